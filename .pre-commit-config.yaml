# Local hooks only: they run the linters in .venv, so a commit gets the same checks as CI.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: python3 dev.py lint
        language: system
        pass_filenames: false
        types_or: [python, toml, markdown]
      - id: quick-tests
        name: quick tests
        entry: python3 dev.py test --quick
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
