"""The architectures of which the sweep checks less than all, each with the reason."""


def _by_name(names_by_reason):
    return {name: why for why, names in names_by_reason.items() for name in names.split()}


NOT_IN_LOAD_MODEL = _by_name(
    {"`load_model` refuses its layers, which are tied": "DiffusionGemmaForBlockDiffusion"}
)
# Only their weights are compared.
NOT_RUN = NOT_IN_LOAD_MODEL | _by_name(
    {
        "Kimi's linear attention needs a GPU": "BailingHybridForCausalLM KimiLinearForCausalLM",
        "Sparse attention needs a GPU": """
            DeepseekV32ForCausalLM DeepseekV4ForCausalLM Glm5NextForConditionalGeneration
            GlmMoeDsaForCausalLM HYV4ForCausalLM MiniMaxM3SparseForConditionalGeneration
            Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration
            Qwen4MoeForConditionalGeneration""",
        "Float experts, or another part, need compiled kernels": """
            BeamForCausalLM ErgoForCausalLM FlintForCausalLM LongcatFlashForCausalLM
            ZayaForCausalLM""",
        "It does not run on text alone": """
            Blip2ForConditionalGeneration Gemma3nForConditionalGeneration
            Qwen3OmniMoeThinkerForConditionalGeneration""",
        "Our stand-in attention is causal": "HrmTextForCausalLM PaliGemmaForConditionalGeneration",
    }
)
NOT_CHECKED = _by_name(
    {
        "vLLM does not load the float model as Transformers saves it": """
            Cosmos3EdgeForConditionalGeneration DoryForCausalLM
            Ernie4_5_VLMoeForConditionalGeneration HYV4VLForConditionalGeneration
            Inkling2ForConditionalGeneration Inkling2LoopForConditionalGeneration
            InklingForCausalLM Molmo2ForConditionalGeneration
            MossTranscribeDiarizeForConditionalGeneration MuseSparkForConditionalGeneration
            NemotronH_Omni_Reasoning_V3 QianfanOCRForConditionalGeneration""",
        "It needs FlashAttention or SciPy": """
            Dots3NoteForCausalLM InklingForConditionalGeneration""",
    }
)
ROTATE, QUARK, FP8, IGNORE = "--rotate", "--format quark", "--scheme-for PATTERN=fp8", "--ignore"
# With these, vLLM stops as it loads the model.
FAILING_OPTIONS = {
    "BloomForCausalLM": ((ROTATE,), "Its loader reorders the rotation's matrix"),
    "GPT2LMHeadModel": ((ROTATE, QUARK, FP8), "Its loader transposes each `weight`"),
    "Glm5NextForConditionalGeneration": (
        (ROTATE, QUARK),
        "In Quark's format it builds latent attention in float",
    ),
    "MiniCPM3ForCausalLM": ((FP8, IGNORE), "Only for `q_a_proj`, to which it gives no name"),
    "Molmo3ForConditionalGeneration": ((ROTATE,), "Its loader splits the rotation's matrix"),
}
