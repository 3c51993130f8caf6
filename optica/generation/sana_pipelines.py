"""The settings of NVIDIA's SANA-Video and LongSANA pipelines, as keys of our model_index.json.

The prompt instructions and the defaults are those in the signatures of diffusers' pipelines, which
the tests compare them with. They are copied here because importing diffusers takes seconds.
"""

from pathlib import Path
from typing import Any

from optica.errors import CheckpointError
from optica.flow.schedule import shift_sigma
from optica.utils.filesystem import read_json

IMAGE_PIPELINE_CLASS = "SanaPipeline"
VIDEO_PIPELINE_CLASSES = ("SanaVideoPipeline", "LongSanaVideoPipeline")
SCHEDULER_CONFIG_FILE = "scheduler/scheduler_config.json"

_DEFAULT_FRAME_COUNT = 81
_DEFAULT_HEIGHT = 480
_DEFAULT_WIDTH = 832
_DEFAULT_STEP_COUNT = 50
_DEFAULT_GUIDANCE = 6.0
_MAX_TEXT_TOKENS = 300
_TRAINED_SIZES = (
    *((448, 896), (480, 832), (528, 768), (560, 720), (624, 624), (672, 592)),
    *((720, 560), (768, 528), (816, 496), (832, 480), (896, 448)),
)

# NVIDIA's prompt instructions (Apache-2.0). The two differ only in the fields of this template.
_INSTRUCTION_TEMPLATE = (
    "Given a user prompt, generate an 'Enhanced prompt' that provides detailed visual descriptions "
    "suitable for {medium} generation. Evaluate the level of detail in the user prompt:\n"
    "- If the prompt is simple, focus on adding specifics about colors, shapes, sizes, textures, "
    "{specifics} scenes.\n"
    "- If the prompt is already detailed, refine and enhance the existing details slightly without "
    "overcomplicating.\n"
    "Here are examples of how to transform or refine prompts:\n"
    "- User Prompt: A cat sleeping -> Enhanced: A small, fluffy white cat {cat_example} pots of "
    "blooming red flowers.\n"
    "- User Prompt: A busy city street -> Enhanced: A bustling city street scene at dusk, "
    "featuring glowing street lamps{street_example} passing by towering glass skyscrapers.\n"
    "Please generate only the enhanced description for the prompt below and avoid including any "
    "additional commentary or evaluations:\n"
    "User Prompt: "
)
_IMAGE_INSTRUCTION = _INSTRUCTION_TEMPLATE.format(
    medium="image",
    specifics="and spatial relationships to create vivid and concrete",
    cat_example="curled up in a round shape, sleeping peacefully on a warm sunny windowsill, "
    "surrounded by",
    street_example=", a diverse crowd of people in colorful clothing, and a double-decker bus",
)
_VIDEO_INSTRUCTION = _INSTRUCTION_TEMPLATE.format(
    medium="video",
    specifics="motion, and temporal relationships to create vivid and dynamic",
    cat_example="slowly settling into a curled position, peacefully falling asleep on a warm sunny "
    "windowsill, with gentle sunlight filtering through surrounding",
    street_example=" gradually lighting up, a diverse crowd of people in colorful clothing walking "
    "past, and a double-decker bus smoothly",
)

# LongSANA's timesteps are 1000, 960, 889 and 727. Its sampler takes each one's sigma from the
# nearest of 1000 evenly spaced noise levels at shift 7.
LONGSANA_SIGMAS = tuple(shift_sigma(index / 1000, 7) for index in (1000, 774, 534, 276))
_LONGSANA_DEFAULT_FRAME_COUNT = 161
_LONGSANA_MAX_TRAINED_FRAME_COUNT = 961
_LONGSANA_MOTION_SCORE = 10

_SCHEDULER_CLASS = "DPMSolverMultistepScheduler"
# The only configuration of that scheduler that equals `optica.flow.solver.solve_dpm`.
_SUPPORTED_SCHEDULER_CONFIG = {
    "_class_name": _SCHEDULER_CLASS,
    "use_flow_sigmas": True,
    "prediction_type": "flow_prediction",
    "num_train_timesteps": 1000,
    "algorithm_type": "dpmsolver++",
    "solver_order": 2,
    "solver_type": "midpoint",
    "final_sigmas_type": "zero",
    "thresholding": False,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
}
# diffusers' values for the keys that a scheduler's config omits.
SCHEDULER_DEFAULTS = {
    **_SUPPORTED_SCHEDULER_CONFIG,
    "_class_name": None,
    "use_flow_sigmas": False,
    "prediction_type": "epsilon",
    "flow_shift": 1.0,
}


def read_sana_video_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the SANA-Video pipeline in `directory`.

    Raises:
        CheckpointError: Its scheduler is not the one that Optica's solver implements.
    """
    path = directory / SCHEDULER_CONFIG_FILE
    scheduler_config = SCHEDULER_DEFAULTS | read_json(path)
    for key, expected in _SUPPORTED_SCHEDULER_CONFIG.items():
        actual = scheduler_config.get(key)
        if actual != expected:
            raise CheckpointError(
                f"{path} has {key} {actual}, but Optica's solver requires {expected}"
            )
    settings = _build_shared_settings(_DEFAULT_FRAME_COUNT, _VIDEO_INSTRUCTION)
    settings["sampling"] = {
        "steps": _DEFAULT_STEP_COUNT,
        "guidance": _DEFAULT_GUIDANCE,
        "shift": scheduler_config["flow_shift"],
    }
    return settings


def get_longsana_settings() -> dict[str, Any]:
    """Return LongSANA's settings.

    Its directory has SANA-Video's scheduler config, which does not apply to it. Its prompt
    instruction is that of the image pipeline.
    """
    settings = _build_shared_settings(_LONGSANA_DEFAULT_FRAME_COUNT, _IMAGE_INSTRUCTION)
    settings["wording"]["motion_score"] = _LONGSANA_MOTION_SCORE
    settings["sampling"] = {"steps": len(LONGSANA_SIGMAS), "guidance": 1, "sigmas": LONGSANA_SIGMAS}
    settings["longest"] = _LONGSANA_MAX_TRAINED_FRAME_COUNT
    return settings


def _build_shared_settings(frame_count: int, instruction: str) -> dict[str, Any]:
    return {
        "video": {"frames": frame_count, "height": _DEFAULT_HEIGHT, "width": _DEFAULT_WIDTH},
        "other_sizes": [list(size) for size in _TRAINED_SIZES],
        "vae_mode": "video",
        "wording": {"instruction": instruction, "lower_case": True, "max_tokens": _MAX_TEXT_TOKENS},
    }
