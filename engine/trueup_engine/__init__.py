"""A serving engine in torch and Triton."""

from trueup_engine.cache.integrity import CacheCorrupt
from trueup_engine.disaggregation.decoding import DecodeEngine
from trueup_engine.disaggregation.prefilling import PrefillEngine
from trueup_engine.engine import Engine
from trueup_engine.errors import BadCheckpoint, BadOption, BadRequest, EngineError, RankFailed, Unsupported
from trueup_engine.images import Image, ImagePrompt
from trueup_engine.parallel.pool import RankPool
from trueup_engine.params import SamplingParams
from trueup_engine.request import Completion, Update
from trueup_engine.speculation.drafter import DraftLogits
from trueup_engine.speculation.drafts import Draft, Proposer
from trueup_engine.trace import OpRecord, StepTrace, Trace

__all__ = [
    "BadCheckpoint",
    "BadOption",
    "BadRequest",
    "CacheCorrupt",
    "Completion",
    "DecodeEngine",
    "Draft",
    "DraftLogits",
    "Engine",
    "EngineError",
    "Image",
    "ImagePrompt",
    "OpRecord",
    "PrefillEngine",
    "Proposer",
    "RankFailed",
    "RankPool",
    "SamplingParams",
    "StepTrace",
    "Trace",
    "Unsupported",
    "Update",
]
