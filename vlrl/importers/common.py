"""Why keys are refused or have no effect, and the keys that several frameworks name alike."""

from vlrl.importers.translation import Table

# These say why a key is refused.
NO_CRITIC = "vlrl trains no critic, and discounts nothing"
NO_EXTRA_HEADS = "vlrl trains no extra prediction heads, and leaves routing to the model"
NO_REWARD_MODEL = "vlrl runs no reward model or sandbox; use the judge reward, or your own function (docs/rewards.md)"
NO_QUANTIZATION = "vlrl trains and generates in bfloat16 or float32"
ADAMW_ONLY = "vlrl has AdamW, with one learning rate and weight decay"
PLAIN_SAMPLING = "vlrl samples with a temperature, top-p and top-k, until the model ends its turn"
PLAIN_LORA = "vlrl trains a new, plain LoRA adapter; to start from an earlier one, give that as the model"
MODELS_FILES = "vlrl takes the config, tokenizer and chat template from the model's folder; put them in a copy of it"
NO_RESUME = "vlrl cannot resume from this framework's checkpoints; export one, and give it as the model"
ONLY_DEFAULT = "vlrl has no counterpart, and takes only its default; remove it to import the rest"
BY_RELEASE = "its meaning depends on the release; "
BY_TOTAL_REWARD = "vlrl redraws the groups whose total rewards are all equal; remove it to accept that"
# These say how vlrl differs.
NEVER_CUT = "vlrl skips an overlong prompt, and never cuts one"
OFFLOAD = "vlrl offloads between updates (train.offload), not within them; see `vlrl plan` for what fits"
GEO3K_LAYOUT = "adds 0.1 on geo3k for a think block before the box; vlrl scores the answer alone"
# These say why a key has no effect.
FEATURE_IS_OFF = "it sets up a feature that is off"
PROCESSES = "vlrl loads data and starts its processes itself; CUDA_VISIBLE_DEVICES still chooses the GPUs"
CHECKPOINT_FORMAT = "vlrl reads Hugging Face safetensors, and writes checkpoints in its format"
PACKING = "vlrl packs by tokens, and the gradient does not depend on the split"
KERNELS = "vlrl chooses its own kernels, sharding and scheduling"
LOGGING = "vlrl logs every step, in the run's folder"

# The prefix `*[.-]` takes a name in any section, and as a flag.
TABLE = Table(
    refused={
        "vlrl has no expert parallelism; remove it, and train on the torch backend": "*expert_model_parallel_size=1",
        "vlrl has no dropout; set it to 0": "*dropout=0 *pdrop=0",
        "vlrl adds no load-balancing loss; set it to 0": "*aux_loss_coef*=0 *moe_z_loss_coeff=0",
        "vlrl always shuffles the rows; remove it to accept that": """*data[._]shuffle=true --dataset_shuffle=true
            --train_dataloader_shuffle=true""",
        "vlrl's schedule starts at 0, and decays once over the whole run; remove it to accept that": """
            *[.-]: lr_warmup_init=0 lr_start=0 lr_decay_steps lr_decay_iters lr_decay_ratio=1 num_cycles=0.5""",
        "vlrl sends the engines new weights after every step": "*.sync_frequency=1 *.model_update_frequency=1",
        NO_CRITIC: "*critic_warmup=0 gamma=1 algorithm.gamma=1 algorithm.lam=1",
        NO_EXTRA_HEADS: "*router_replay[._]mode=disable|disabled *.moe_router_force_load_balancing=false",
        NO_QUANTIZATION: "*quantization *.fp8 *[.-]fp16=false *dtype=bfloat16|bf16|float32|fp32|auto",
        MODELS_FILES: "*.tokenizer_path *.mm_processor_kwargs.*",
        PLAIN_SAMPLING: """*: presence_penalty=0 frequency_penalty=0 repetition_penalty=1 min_p=0 num_beams=1
            ignore_eos=false do_sample=true .stop stop_strings stop_words""",
    },
    differs={
        "run `vlrl eval` on this config, in place of `vlrl train`": "trainer.val_only=false",
        OFFLOAD: "*optimizer_cpu_offload=false",
    },
    no_effect={
        "`seed` seeds everything": "*.seed *.data_seed *.data_loader_seed",
        "vlrl runs no code from a model's folder": "*.trust_remote_code",
        PACKING: "*micro_batch_size *padding_free *.use_remove_padding *.ulysses_size *.ulysses_sequence_parallel_size",
        KERNELS: """*[.-]: *_fusion attention_backend attention_softmax_in_fp32 *attn_implementation use_flash_attn
            transformer_impl recompute_granularity recompute_method recompute_num_layers recompute_modules
            use_distributed_optimizer overlap_grad_reduce overlap_param_gather *_p2p_comm tp_comm_overlap
            deallocate_pipeline_outputs *_model_parallel_size context_parallel_size expert_tensor_parallel_size
            sequence_parallel *_pipeline_num_layers num_layers_in_*_pipeline_stage account_for_*_in_pipeline_split
            pipeline_model_parallel_layout variable_seq_lengths moe_grouped_gemm moe_token_dispatcher_type
            moe_enable_deepep moe_shared_expert_overlap moe_layer_recompute use_precision_aware_optimizer
            optimizer_offload_fraction overlap_cpu_optimizer_d2h_h2d fsdp_size use_orig_params reshard_after_forward
            wrap_policy.* use_torch_compile full_determinism free_cache_engine""",
    },
)
