"""What a `quantization_config` says, whichever tool wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mxfp4_linear.checkpoints.encodings.scales import Block
from mxfp4_linear.checkpoints.formats.rotation import Rotation, as_list
from mxfp4_linear.operation import FP8, SCHEMES, W4A8, Operation
from mxfp4_linear.recipe.names import NamePatterns

EXPERTS = r"re:(.*\.)?experts(\..*)?$"
KV_CACHE_NOTE = "its FP8 KV-cache scales are for engines; here the cache keeps the model's dtype"
BY_TOKEN_NOTE = "its FP8 activations ask for a scale by group or by tensor; here each token has one"
INPUTS_THAT_RUN = (
    "MXFP4 weights run with unquantized activations, dynamic MXFP4 ones, or FP8 (E4M3) ones that "
    "are dynamic or have one static scale"
)


class Setting(NamedTuple):
    """How the config has some layers quantized."""

    precision: str  # a scheme of MXFP4 weights, or the label of another encoding
    static: bool | None = False  # each layer stores one scale for its input; None if it may
    block: Block | None = None  # what a scale of the other encoding covers
    note: str | None = None  # where we compute otherwise than the tool does
    by_token: bool = False  # FP8 weights meet FP8 inputs, with a scale for each token


FP8_BY_GROUP = Setting(W4A8.name, note=BY_TOKEN_NOTE)
FP8_BY_ROW = Setting(FP8.name, by_token=True)
FP8_BY_BLOCK = Setting(FP8.name, block=(128, 128))  # the one size that engines have kernels for
Precision = Operation | Setting  # of MXFP4 layers, or of FP8 ones
Rule = tuple[str, Setting | None]  # a pattern; None leaves its layers in float


@dataclass
class Quantization:
    format_name: str
    rules: list[Rule]  # the first match decides
    rotation: Rotation | None = None
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._patterns = NamePatterns(pattern for pattern, _ in self.rules)
        self.settings = list(dict.fromkeys(setting for _, setting in self.rules if setting))
        self.notes = list(dict.fromkeys([*self.notes, *(s.note for s in self.settings if s.note)]))

    @property
    def precisions(self) -> set[str]:
        return {setting.precision for setting in self.settings}

    @property
    def schemes(self) -> set[str]:
        """The schemes of its MXFP4 layers. It has none if it is not an MXFP4 checkpoint."""
        return self.precisions & SCHEMES.keys()

    def setting_of(self, layer: str) -> Setting | None:
        index = self._patterns.first_match(layer)
        return None if index is None else self.rules[index][1]

    def precision_of(self, layer: str) -> str | None:
        setting = self.setting_of(layer)
        return setting.precision if setting else None

    def excludes(self, layer: str) -> bool:
        """Whether a rule leaves the layer in float, which is more than no rule matching it."""
        return self._patterns.matches(layer) and self.setting_of(layer) is None


class Contents(NamedTuple):
    """What a config that we write has to say."""

    usual: Operation
    exceptions: dict[Precision, tuple[list[str], list[str]]]  # layers, and blocks of experts
    excluded: list[str]
    rotated: list[str]
    unrotated: list[str]  # the other quantized layers, but no experts unless some are rotated
    rotates_experts: bool


def scale_rule_note(rule: str | None) -> str | None:
    if rule is None or rule.lower() == "even":
        return None
    return f"it asks for activation scales by the {rule.lower()!r} rule; here they follow 'even'"


def exclusions(patterns: Sequence[str] | None) -> list[Rule]:
    return [(pattern, None) for pattern in as_list(patterns or [])]
