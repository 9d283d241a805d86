"""A run's folder."""

import os
import shutil
from pathlib import Path

from hyper_parallel.config import RunConfig, dump_config, load_config
from hyper_parallel.errors import ConfigError


class RunFolder:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._setting = config, config.output.setting("dir")
        self.path = Path(config.output.dir)
        self.config_file = self.path / "config.yaml"
        self.metrics_file = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self._fingerprint_file = self.path / ".data-fingerprint"

    def check(self) -> None:
        """Raise if the run cannot write here, or would overwrite what is not its own."""
        if not self._nearest_existing().is_dir() or not os.access(self._nearest_existing(), os.W_OK | os.X_OK):
            raise ConfigError(f"{self._setting} cannot be written to, because of {self._nearest_existing()}.")
        if not self.metrics_file.exists():
            for taken in filter(Path.exists, (self.config_file, self.model)):
                raise ConfigError(f"{self._setting} is not a run's folder, and has {taken.name} in it. Choose another.")
        elif Path(self._config.model.path).resolve() == self.model.resolve():
            raise ConfigError(f"{self._setting} would overwrite the model that this run starts from. Choose another.")
        elif self._keeps_model and not (
            self.config_file.exists() and load_config(self.config_file, []) == self._config
        ):
            raise self._taken_by("other settings")

    def holds_finished_run(self, data_fingerprint: str) -> bool:
        if self._keeps_model and not (
            self._fingerprint_file.exists() and self._fingerprint_file.read_text() == data_fingerprint
        ):
            raise self._taken_by("other data")
        return self._keeps_model

    def start(self, data_fingerprint: str, bytes_needed: int) -> None:
        if (free := shutil.disk_usage(self._nearest_existing()).free) < bytes_needed:
            raise ConfigError(
                f"{self._setting} has {free / 2**30:.2f} GiB free, and the trained model will need "
                f"{bytes_needed / 2**30:.2f}. Make room, or choose another folder."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if self.model.exists():  # set aside, so that it is not taken for this run's result
                previous = self.path / "model.previous"
                shutil.rmtree(previous, ignore_errors=True)
                self.model.rename(previous)
            self.metrics_file.write_text("")
            self.config_file.write_text(dump_config(self._config), encoding="utf-8")
            self._fingerprint_file.write_text(data_fingerprint)
        except OSError as error:
            raise ConfigError(f"{self._setting} cannot be written to: {error}.") from None

    @property
    def _keeps_model(self) -> bool:
        return self.model.exists() and self._config.output.resume != "never"

    def _taken_by(self, difference: str) -> ConfigError:
        return ConfigError(
            f"{self._setting} holds the model of a run with {difference}. "
            "Choose another folder, or set output.resume=never to replace it."
        )

    def _nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
