# The checks of CI, from the same virtual environment: `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make lint
        language: system
        files: \.(py|toml)$
        pass_filenames: false
