"""Every flag of `vllm serve` 0.36, and some that older releases had, in three kinds. docs/from-vllm.md shows them.

A flag is accepted and ignored only if it tunes speed or logging, or picks what we detect. If ignoring it would change
answers or weaken security, it is refused. In the lists, commas join the spellings of one flag.
"""

from dataclasses import dataclass

from paged_inference_engine.api import MAX_DRAFTS

from . import values
from .values import Reader


@dataclass(frozen=True)
class Honoured:
    """These flags become our settings. In every kind of row, `flags` take a value and `switches` take none."""

    flags: str = ""
    switches: str = ""
    read: Reader | None = None  # This translates a value that vLLM spells in another way.
    setting: str = ""  # This names our setting, if it is not named as the flag is.
    variable: str = ""  # This environment variable is set in place of a setting.
    several: bool = False  # Each flag may be followed by several values.


@dataclass(frozen=True)
class Accepted:
    """These flags are ignored, and the log says why."""

    notice: str
    flags: str = ""
    switches: str = ""


@dataclass(frozen=True)
class Refused:
    """These flags stop start-up. A switch that is turned off (--no-...) asks for nothing, and passes."""

    reason: str
    flags: str = ""
    switches: str = ""
    unless: tuple[str, ...] = ()  # These values pass, since they ask for what happens anyway.


Row = Honoured | Accepted | Refused

HONOURED = [
    Honoured(
        """--model --revision --tokenizer --tokenizer-revision --hf-overrides --generation-config
        --override-generation-config --chat-template --default-chat-template-kwargs --seed
        --host --port --root-path --allowed-origins --api-server-count,-asc --shutdown-timeout --otlp-traces-endpoint
        --ssl-certfile --ssl-keyfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers
        --device --tensor-parallel-size,-tp,--tp --data-parallel-size,-dp,--dp
        --gpu-memory-utilization,--device-memory-utilization""",
        switches="--enable-prefix-caching --disable-fastapi-docs --enable-lora --return-tokens-as-token-ids",
    ),
    Honoured(switches="--enable-expert-parallel,-ep"),
    Honoured("--nnodes,-n --node-rank,-r --master-addr --master-port", switches="--headless"),
    Honoured("--max-loras --max-lora-rank", switches="--enable-sleep-mode"),
    Honoured("--served-model-name --api-key --lora-modules", several=True),
    Honoured(
        "--limit-mm-per-prompt --mm-processor-kwargs --allowed-local-media-path", switches="--language-model-only"
    ),
    Honoured("--allowed-media-domains", several=True),
    Honoured("--runner --convert --pooler-config"),
    Honoured("--override-pooler-config", setting="pooler_config"),
    Honoured("--task", read=values.task, setting="convert"),
    Honoured("--dtype", read=values.spelt(half="float16", float="float32")),
    Honoured("--max-model-len", read=values.context_length),
    Honoured("--max-num-seqs", read=values.at_most(1024)),
    Honoured("--max-num-batched-tokens", read=values.at_most(32768)),
    Honoured("--kv-cache-memory-bytes", read=values.count),
    Honoured("--kv-offloading-size"),
    Honoured("--block-size", read=values.block_size),
    Honoured("--kv-cache-dtype", read=values.kv_cache_dtype),
    Honoured("--quantization,-q", read=values.quantization),
    Honoured("--load-format", read=values.load_format),
    Honoured("--speculative-config,-sc", read=values.drafts, setting="speculative_tokens"),
    Honoured("--spec-model", setting="draft"),
    Honoured("--spec-tokens", read=values.at_most(MAX_DRAFTS), setting="speculative_tokens"),
    Honoured("--structured-outputs-config", read=values.grammar_backend),
    Honoured("--max-logprobs", read=values.logprobs_limit),
    Honoured("--logprobs-mode"),
    Honoured("--num-gpu-blocks-override", setting="num_blocks"),
    Honoured("--max-num-queued-reqs", read=values.count, setting="max_queued_requests"),
    Honoured("--download-dir", variable="HF_HUB_CACHE"),
    Honoured("--hf-token", read=values.hub_token, variable="HF_TOKEN"),
]

ACCEPTED = [
    Accepted(
        "tool calls and reasoning are always parsed, in the format that the chat template shows",
        "--tool-call-parser --reasoning-parser --chat-template-content-format",
        switches="--enable-auto-tool-choice --enable-reasoning",
    ),
    Accepted("no code from a model's folder is ever run", "--code-revision", switches="--trust-remote-code"),
    Accepted(
        "the model is read from config.json, tokenizer.json and its safetensors",
        """--tokenizer-mode --config-format --model-impl --ignore-patterns --model-loader-extra-config
        --safetensors-load-strategy --safetensors-prefetch-num-threads --safetensors-prefetch-block-size
        --pt-load-map-location --max-parallel-loading-workers --model-share-config""",
        switches="--use-tqdm-on-load --release-weight-page-cache --shuffle-safetensors-files",
    ),
    Accepted(
        "the engine has its own kernels and graphs",
        """--attention-backend --attention-config,-ac --compilation-config,-cc --optimization-level,-O --kernel-config
        --performance-mode --cudagraph-capture-sizes --max-cudagraph-capture-size --ir-op-priority --moe-backend
        --linear-backend --sparse-indexer-topk-backend --additional-config --guided-decoding-backend
        --cuda-graph-sizes --max-seq-len-to-capture""",
        switches="""--enforce-eager --enable-flashinfer-autotune --monokernel --use-fp64-gumbel --enable-cumem-allocator
        --disable-cascade-attn""",
    ),
    Accepted(
        "the engine has its own scheduler, which always chunks prompts, overlaps steps and heeds priority",
        """--scheduling-policy --max-num-scheduled-tokens --max-num-active-seqs --long-prefill-token-threshold
        --watermark --prefill-schedule-interval --prefill-hold-ttft-weight --prefill-hold-max-wait --stream-interval
        --cache-aware-admission-window --cache-aware-admission-threshold --async-scheduling-depth
        --renderer-num-workers --num-scheduler-steps --max-num-partial-prefills --max-long-partial-prefills""",
        switches="""--enable-chunked-prefill --async-scheduling --long-prefill-token-threshold-adaptive
        --scheduler-reserve-full-isl --enable-prefill-hold --disable-frontend-multiprocessing
        --disable-async-output-proc""",
    ),
    Accepted(
        "the KV cache is sized by --gpu-memory-utilization or --num-blocks, and in host memory by --kv-offloading-size",
        """--kv-cache-dtype-skip-layers --kv-offloading-backend
        --prefix-caching-hash-algo --prefix-cache-retention-interval --prefix-match-unit --swap-space
        --max-num-inflight-kv-loads --max-async-kv-loads-per-step""",
        switches="""--enable-extensible-kv-cache --disable-hybrid-kv-cache-manager --kv-sharing-fast-prefill
        --swa-bounded-replay --calculate-kv-scales""",
    ),
    Accepted(
        "all weights stay on the device",
        """--cpu-offload-gb --cpu-offload-params --offload-backend --offload-group-size --offload-num-in-group
        --offload-prefetch-step --offload-params""",
    ),
    Accepted(
        "every adapter stays in host memory, in the model's precision, and one that cannot be served is refused",
        """--max-cpu-loras --lora-dtype --max-expert-lora-rank --lora-split-k-reduction
        --max-lora-cls-labels --lora-extra-vocab-size""",
        switches="""--fully-sharded-loras --enable-lora-embedding-modules --specialize-active-lora
        --enable-mixed-moe-lora-format --enable-moe-shared-loras""",
    ),
    Accepted("a draft head's own files say which method it is", "--spec-method"),
    Accepted(
        "a model is split only by --tensor-parallel-size and --enable-expert-parallel",
        """--distributed-executor-backend --distributed-timeout-seconds --cpu-distributed-timeout-seconds
        --decode-context-parallel-size,-dcp --dcp-comm-backend --dcp-kv-cache-interleave-size
        --cp-kv-cache-interleave-size --all2all-backend --all2all-timeout-seconds --eplb-config --ubatch-size
        --expert-placement-strategy --dbo-decode-token-threshold --dbo-prefill-token-threshold --dbo-schedule
        --dp-sync-interval --pp-microbatch-min-tokens --numa-bind-nodes --numa-bind-cpus""",
        switches="""--enable-ep-weight-filter --enable-eplb --enable-dbo --enable-hc-sp
        --enable-batch-sharded-sampling --enable-shm-tensor-arena --disable-custom-all-reduce --dcp-q-replicate
        --disable-nccl-for-dp-synchronization --numa-bind""",
    ),
    Accepted(
        "a worker that dies or hangs is always replaced, and its requests resume",
        "--fault-tolerance-config --watchdog-config",
        switches="--enable-fault-tolerance",
    ),
    Accepted(
        "images are decoded, cached and scheduled in our own way, and a request with audio or video gets 400",
        """--media-io-kwargs --mm-processor-cache-gb --mm-processor-cache-type --mm-processor-device
        --mm-hasher-algorithm --mm-shm-cache-max-object-size-mb --mm-shm-cache-buffer-name --mm-encoder-tp-mode
        --mm-encoder-attn-backend --mm-encoder-attn-dtype --mm-encoder-fp8-scale-path --mm-encoder-fp8-scale-save-path
        --mm-encoder-fp8-scale-save-margin --mm-tensor-ipc --mm-ipc-gpu-memory-gb --video-pruning-rate
        --video-pruning-method --encoder-cache-size --default-mm-loras""",
        switches="""--skip-mm-profiling --interleave-mm-strings --disable-chunked-mm-input
        --mm-encoder-fp8-scale-save-every-wrap --mm-device-do-normalize --trust-request-mm-kwargs
        --disable-mm-preprocessor-cache --enable-tower-connector-lora""",
    ),
    Accepted(
        "recurrent states are always float32, with the engine's own kernels and snapshots",
        """--mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-cache-mode --mamba-block-size --mamba-cache-philox-rounds
        --mamba-backend --mamba-prefill-backend --mamba-ssu-algorithm --replayssm-buffer-len --gdn-prefill-backend""",
        switches="--enable-mamba-cache-stochastic-rounding --enable-mamba-shared-prefix-checkpoint --use-replayssm",
    ),
    Accepted(
        "no model that is served here uses it",
        "--kda-prefill-backend --kda-decode-backend --engram-config --diffusion-config,-dc --cohere-format",
        switches="--cohere-is-reasoning-model --enable-flash-late-interaction",
    ),
    Accepted(
        "each request gets one line in the log, which never holds a prompt or a reply",
        """--log-level --logging-config --log-config-file --uvicorn-log-level --max-log-len
        --disable-access-log-for-endpoints""",
        switches="""--disable-log-requests --enable-log-requests --enable-log-outputs --enable-log-deltas
        --disable-log-stats --disable-uvicorn-access-log --log-error-stack --aggregate-engine-logging
        --enable-logging-iteration-details --fail-on-environ-validation""",
    ),
    Accepted(
        "the set of metrics and spans is fixed, and there is no profiler",
        """--collect-detailed-traces --show-hidden-metrics-for-version --custom-histogram-buckets
        --kv-cache-metrics-sample --per-request-spec-decode-metrics --profiler-config --jit-monitor-mode""",
        switches="""--kv-cache-metrics --cudagraph-metrics --enable-mfu-metrics --enable-per-request-metrics
        --enable-server-load-tracking --enable-layerwise-nvtx-tracing --jit-monitor-verbose --ray-workers-use-nsight""",
    ),
    Accepted(
        "that is always on",
        "--sse-keep-alive-interval",
        switches="""--enable-request-id-headers --enable-prompt-tokens-details --enable-tokenizer-info-endpoint
        --exclude-tools-when-tool-choice-none""",
    ),
    Accepted("system_fingerprint always names the weights", "--fingerprint-mode --fingerprint-value"),
    Accepted("the page at /docs loads its scripts from the internet", switches="--enable-offline-docs"),
    Accepted("browsers may send a key in a header, but no cookies", switches="--allow-credentials"),
]

REFUSED = [
    Refused("an adapter is always applied whole: save a copy with only those modules", "--lora-target-modules"),
    Refused(
        "a checkpoint is served in its own format, and a plain one takes --quantization",
        "--quantization-config",
        switches="--allow-deprecated-quantization",
    ),
    Refused(
        "a model is split only by --tensor-parallel-size: give that all of the GPUs",
        "--pipeline-parallel-size,-pp --prefill-context-parallel-size,-pcp",
        unless=("1",),
    ),
    Refused(
        "for workers on several machines, run `paged worker` on each, and name them in `paged frontend --workers`",
        """--data-parallel-rank,-dpn --data-parallel-start-rank,-dpr
        --data-parallel-size-local,-dpl --data-parallel-address,-dpa --data-parallel-rpc-port,-dpp
        --data-parallel-backend,-dpb --data-parallel-coordinator-startup-timeout-seconds
        --data-parallel-supervisor-port --dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s
        --dp-supervisor-probe-failure-threshold --elastic-ep-max-dp-size --headless-client-handshake-address""",
        switches="""--data-parallel-hybrid-lb,-dph --data-parallel-external-lb,-dpe
        --data-parallel-multi-port-external-lb,-dpm --enable-elastic-ep""",
        unless=("mp",),
    ),
    Refused("choose the GPUs with CUDA_VISIBLE_DEVICES", "--device-ids"),
    Refused(
        "prefill and decode are not split between servers, and KV never leaves its machine",
        """--kv-transfer-config --kv-events-config --ec-transfer-config --ec-events-config --ec-manager-config
        --mm-tensor-refs-config""",
        switches="--enable-scale-out --tokens-only --mm-encoder-only --enable-prompt-token-ids --skip-tokenizer-init",
    ),
    Refused(
        "there is one way to sleep, and new weights come only from files: see /update_weights_from_disk",
        "--sleep-mode-backend --sleep-preserve-parameter-names --weight-transfer-config",
        switches="--sleep-mode-offload-cudagraph --enable-nccl-comm-suspend --checkpoint-prepare-on-startup",
    ),
    Refused(
        "plug-ins are not loaded, so what they check or change would be missing",
        """--middleware --logits-processors --tool-parser-plugin --reasoning-parser-plugin --io-processor-plugin
        --worker-cls --worker-extension-cls --scheduler-cls --model-class-overrides --endpoint-plugin-stop-timeout
        --tool-server""",
        unless=("auto",),
    ),
    Refused(
        "change the model's config with --hf-overrides",
        "--hf-config-path --rope-scaling --rope-theta",
        switches="--disable-sliding-window",
    ),
    Refused(
        "it changes what replies hold, and nothing here does the same",
        """--masked-token-ids --watermark-config --response-role --reasoning-config
        --reasoning-effort-map --anthropic-disabled-thinking-effort --aux-output-config""",
        switches="--return-sampling-mask --enable-return-routed-experts",
        unless=("assistant", "auto"),
    ),
    Refused("set `strict` on each tool that must follow its schema", "--tool-strict-level", unless=("auto",)),
    Refused("have clients ask for usage with stream_options.include_usage", switches="--enable-force-include-usage"),
    Refused(
        "a request cannot bring its own template, embeddings or replayed tokens",
        switches="--trust-request-chat-template --enable-prompt-embeds --enable-mm-embeds --enable-trace-replay",
    ),
    Refused(
        "that limit cannot be set here: keep it in a proxy",
        "--max-num-queued-tokens --max-tokenize-tokens --h11-max-incomplete-event-size --h11-max-header-count",
    ),
    Refused(
        "a site in --allowed-origins may use every method and header",
        "--allowed-methods --allowed-headers",
        unless=('["*"]',),
    ),
    Refused("certificates are read once: restart the frontend to renew them", switches="--enable-ssl-refresh"),
    Refused("only HTTP on a TCP port is served", "--uds --grpc-port", switches="--grpc"),
]

TABLE: list[Row] = [*HONOURED, *ACCEPTED, *REFUSED]


def spellings(flags: str) -> list[list[str]]:
    """Returns the spellings of each flag in a row's list. A flag's first spelling is its name."""
    return [flag.split(",") for flag in flags.split()]
