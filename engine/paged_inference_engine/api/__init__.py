"""Defines everything that crosses the engine's boundary, with its bounds. Importing this never loads torch."""

from .adapters import Adapter
from .config import MAX_DRAFTS, MAX_LORA_RANK, SPARE_ADAPTER_PLACES, EngineConfig
from .errors import PromptTooLong, RequestError, SetupError
from .host_memory import HostMemory
from .images import Image, ImageInput, Pixels
from .limits import Geometry, Limits, StoreShape
from .loan import Loan
from .nodes import FirstNode, OtherNodes, Traits
from .requests import (
    LOGPROBS_CEILING,
    MAX_LISTED_TOKENS,
    MAX_TOP_LOGPROBS,
    QUESTION_KINDS,
    Constraint,
    Count,
    Fault,
    Finish,
    Logprob,
    LogprobsMode,
    Lookahead,
    Pooling,
    PoolingParams,
    Question,
    QuestionKind,
    Questions,
    Request,
    Sampling,
    TokenId,
    Update,
)
from .sleep import SLEEP_TAGS, SleepLevel, SleepTag
from .status import Info, ModelTask, Stats

__all__ = [
    "LOGPROBS_CEILING",
    "MAX_DRAFTS",
    "MAX_LISTED_TOKENS",
    "MAX_LORA_RANK",
    "MAX_TOP_LOGPROBS",
    "QUESTION_KINDS",
    "SLEEP_TAGS",
    "SPARE_ADAPTER_PLACES",
    "Adapter",
    "Constraint",
    "Count",
    "EngineConfig",
    "Fault",
    "Finish",
    "FirstNode",
    "Geometry",
    "HostMemory",
    "Image",
    "ImageInput",
    "Info",
    "Limits",
    "Loan",
    "Logprob",
    "LogprobsMode",
    "Lookahead",
    "ModelTask",
    "OtherNodes",
    "Pixels",
    "Pooling",
    "PoolingParams",
    "PromptTooLong",
    "Question",
    "QuestionKind",
    "Questions",
    "Request",
    "RequestError",
    "Sampling",
    "SetupError",
    "SleepLevel",
    "SleepTag",
    "Stats",
    "StoreShape",
    "TokenId",
    "Traits",
    "Update",
]
