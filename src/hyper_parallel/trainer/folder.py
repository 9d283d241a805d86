"""A run's folder."""

import shutil
from pathlib import Path

from hyper_parallel.config import RunConfig, dump_config, load_config
from hyper_parallel.errors import ConfigError


class RunFolder:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.path = Path(config.output.dir)
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model = self.path / "model"

    def holds_finished_run(self) -> bool:
        """Whether this very run has finished here. Raises if starting it would overwrite something else."""
        setting = self._config.output.setting("dir")
        if not self.metrics_file.exists():
            for taken in filter(Path.exists, (self.config_file, self.model)):
                raise ConfigError(
                    f"{setting} is not a run's folder, and a run would overwrite {taken}. Choose another."
                )
            return False
        if Path(self._config.model.path).resolve() == self.model.resolve():
            raise ConfigError(f"{setting} would overwrite the model that this run starts from. Choose another.")
        if self._config.output.resume == "never" or not self.model.exists():
            return False
        if not self.config_file.exists() or load_config(self.config_file, []) != self._config:
            raise ConfigError(
                f"{setting} holds the model of a run with other settings. "
                "Choose another folder, or set output.resume=never to replace it."
            )
        return True

    def start(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if self.model.exists():  # set aside, so that it is not taken for this run's result
                previous = self.path / "model.previous"
                shutil.rmtree(previous, ignore_errors=True)
                self.model.rename(previous)
            self.metrics_file.write_text("")
            self.config_file.write_text(dump_config(self._config), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"{self._config.output.setting('dir')} cannot be written to: {error}.") from None
