"""The random numbers that `train_dataloader()` and `val_dataloader()` draw, as when they split or subsample data."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lightning_devguard.compat import loops
from lightning_devguard.findings import FindingLog
from lightning_devguard.resume.data.draws import Generators, States
from lightning_devguard.resume.rng_state import GLOBAL_GENERATORS, generators_under

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class LoaderRequests:
    """`draws` has, by hook, the state of each generator that its latest call drew from, as it was before that call."""

    def __init__(self, trainer: "Trainer", log: FindingLog) -> None:
        self._trainer, self._log = trainer, log
        self.draws: dict[str, States] = {}
        self._to_repeat: dict[str, States] = {}
        self.close = loops.request_loaders_through(trainer, self._request).close

    def repeat(self, draws: Mapping[str, States]) -> None:
        """Have the next call of each hook draw the numbers that the saved run's last call drew."""
        self._to_repeat = dict(draws)

    def _request(self, hook: str, owner: Any, request: Callable[[], Any]) -> Any:
        saved, generators = self._to_repeat.pop(hook, {}), None
        with self._log.warn_on_error("recording the random state"):
            found = Generators(GLOBAL_GENERATORS | generators_under({"owner": owner}, {id(self._trainer)}))
            own = found.states()
            found.restore(saved)
            before, generators = found.states(), found
        loaders = request()
        if generators is not None:
            after = generators.states()
            self.draws[hook] = {name: state for name, state in before.items() if state != after[name]}
            generators.restore({name: own[name] for name in saved if name in own})
        return loaders
