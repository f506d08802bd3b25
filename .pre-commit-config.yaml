# The hooks use the tools of your environment, as CI does: pip install -e ".[lint]"
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: mypy, language: system, files: ^lightning_devguard/, pass_filenames: false}
      - id: lint-imports
        name: imports point down only
        entry: lint-imports
        language: system
        files: ^lightning_devguard/
        pass_filenames: false
