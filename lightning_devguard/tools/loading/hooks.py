"""Call what `load_from_checkpoint` calls on a LightningModule before it loads the weights."""

from collections.abc import Mapping
from typing import Any

from lightning_devguard.compat.lightning import HYPERPARAMETER_KEYS, HYPERPARAMETER_TYPE_KEYS, lightning_home, overrides
from lightning_devguard.files import embedded
from lightning_devguard.files.find_weights import is_lightning
from lightning_devguard.files.manifest import CheckpointError
from lightning_devguard.files.placeholders import RefusedEntry, refused_entries
from lightning_devguard.files.read import NeedsTrustError
from lightning_devguard.findings import format_error
from lightning_devguard.tools.loading.hyperparameters import ARGUMENT_KEYS

# Lightning's own entries, which a model's hook can do without.
TRAINER_KEYS = frozenset(
    {*ARGUMENT_KEYS, *HYPERPARAMETER_KEYS, *HYPERPARAMETER_TYPE_KEYS}
    | {"callbacks", "loops", "lr_schedulers", "optimizer_states"}
)


def run_load_hooks(model: Any, content: Any, path: str) -> Any:
    """Return the checkpoint as the hooks left it. They never get a placeholder for an object that was not built."""
    if not lightning_home(type(model)):
        return content
    model.configure_model()
    if not (is_lightning(content) and overrides(type(model), "on_load_checkpoint")):
        return content
    hook = f"{type(model).__name__}.on_load_checkpoint"
    withheld = {entry.key: entry for entry in refused_entries(content)}
    for key, entry in withheld.items():
        if key not in TRAINER_KEYS:
            raise _needs_entry(hook, entry, path)
    content = {key: value for key, value in content.items() if key not in withheld}
    try:
        model.on_load_checkpoint(content)
    except Exception as error:
        _explain(error, hook, withheld, path)
        raise
    return content


def _needs_entry(hook: str, entry: RefusedEntry, path: str) -> NeedsTrustError:
    return NeedsTrustError(f"{hook} may need {entry.path} from {path}, which is a {entry.class_name}.")


def _explain(error: Exception, hook: str, withheld: Mapping[Any, RefusedEntry], path: str) -> None:
    """Raise a clearer error, if the hook failed over an entry that it did not get as it was saved."""
    for key, entry in withheld.items():
        if isinstance(error, KeyError) and key in error.args:
            raise _needs_entry(hook, entry, path) from None
    raise_if_converted(error, hook, path)


def raise_if_converted(error: Exception, code: str, path: str) -> None:
    """Blame the failure of the user's `code` on the objects that `convert` replaced in this file, if it did."""
    if replaced := embedded.replaced_objects(path):
        raise CheckpointError(
            f"{code} failed on {path} ({format_error(error)}). That file was converted, and has plain data in place "
            f"of {replaced}.",
            "load the file that it was converted from, with weights_only=False if you trust that to run code.",
        ) from error
