"""The line in the log that gives our share of a model's weights."""

from collections import Counter
from typing import Any

from mxfp4_linear.integrations.serving import METHOD_NAME, EngineLogger


class Census:
    """Counts the weights as the model is built, and gives our share once they are loaded."""

    def __init__(self, logger: EngineLogger) -> None:
        self.logger = logger
        self.layers: dict[str, tuple[str, int, bool]] = {}  # a model may build a layer twice
        self.is_announced = False

    def add(self, name: str, kind: str, size: int, is_ours: bool, method: Any) -> None:
        self.layers[name] = kind, size, is_ours
        if method is not None:
            process = method.process_weights_after_loading

            def announce_and_process(layer: Any) -> None:
                self._announce()
                process(layer)

            method.process_weights_after_loading = announce_and_process

    def _announce(self) -> None:
        if self.is_announced:
            return
        self.is_announced = True
        ours = [(kind, size) for kind, size, is_ours in self.layers.values() if is_ours]
        if not ours:
            self.logger.warning_once(f"{METHOD_NAME} runs none of this model's weights")
            return
        share = sum(size for _, size in ours) / sum(size for _, size, _ in self.layers.values())
        counts = Counter(kind for kind, _ in ours)
        listed = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
        self.logger.info_once(
            f"{METHOD_NAME} runs {share:.1%} of the quantizable weights ({listed})"
        )
