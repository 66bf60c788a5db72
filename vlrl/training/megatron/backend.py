"""One rank of a policy or reference under Megatron's schedules."""

import gc
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from vlrl.errors import RunError, UserError
from vlrl.training.backend import FILLER_PACK, Backend, BackendSpec, Consumer
from vlrl.training.megatron import weights
from vlrl.training.megatron.microbatches import Microbatch, microbatch_count, microbatches
from vlrl.training.megatron.optimizer import Optimizer
from vlrl.training.megatron.stage import Stage
from vlrl.training.work import PackPlan


class MegatronBackend(Backend):
    """One rank's slice of the model, and its shard of Megatron's distributed optimizer."""

    def __init__(self, spec: BackendSpec) -> None:
        super().__init__(spec)
        self._joined_alone = not dist.is_initialized()
        self._started_megatron = not parallel_state.model_parallel_is_initialized()
        self._join()
        model = self.family.empty_model(spec.model.dtype)
        self._shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self._remember_source(self._shapes)
        stage = Stage(spec, model).train(spec.trains)
        self._stage = stage
        self._runnable = stage  # Megatron's schedules call this. For training it is wrapped in DDP below.
        weights.load(stage, self.family, self._shapes, spec.model.stored_weights())
        tensor_rank = parallel_state.get_tensor_model_parallel_rank()
        context_rank = parallel_state.get_context_parallel_rank()
        self.reports = stage.post_process and tensor_rank == 0 and context_rank == 0
        self._head = replace(
            spec.head(),
            first_id=tensor_rank * stage.gpt.vocab_size // spec.parallel.tensor,
            group=parallel_state.get_tensor_model_parallel_group(),
        )
        if spec.trains:
            weight_count = sum(weight.numel() for weight in stage.parameters())
            settings = DistributedDataParallelConfig(
                use_distributed_optimizer=True,
                grad_reduce_in_fp32=True,
                overlap_grad_reduce=True,
                # 40 million is Megatron's default. A small model gets several buckets too, because saving holds a
                # few copies of one bucket.
                bucket_size=min(40_000_000, weight_count // 16),
            )
            self._runnable = DistributedDataParallel(stage.config, settings, stage)
            stage.config.no_sync_func = self._runnable.no_sync
            stage.config.finalize_model_grads_func = self._finish_gradients
            self._optimizer = Optimizer(self._runnable, spec.config.train)

    def data_rank(self) -> int:
        return parallel_state.get_data_parallel_rank()

    def step(self, learning_rate: float) -> float:
        norm = self._optimizer.step(learning_rate)
        self.discard_gradient()
        return norm

    def discard_gradient(self) -> None:
        self._runnable.zero_grad_buffer()
        self._optimizer.zero_grad()

    def _load_optimizer(self, folder: Path) -> None:
        self._optimizer.load(folder)

    def close(self) -> None:
        """Leave the process as it was, for a later run in another layout."""
        if self.spec.trains:
            # Both hold autograd nodes whose hooks refer back to this backend, and the garbage collector cannot see such
            # a cycle. It would keep the weights, the optimizer's state and the process groups until the process ends.
            self._runnable.grad_accs.clear()
            del self._optimizer
            gc.collect()
        if self._started_megatron:
            _destroy_parallel_state()
        if self._joined_alone:
            dist.destroy_process_group()

    def _join(self) -> None:
        on_gpu = self.device.type == "cuda"
        parallel = self.spec.parallel
        if not on_gpu and torch.cuda.is_available():
            raise UserError("Megatron runs on a CPU only where it sees no GPU; set CUDA_VISIBLE_DEVICES to nothing")
        if self._joined_alone:
            transport = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            dist.init_process_group(transport, store=dist.HashStore(), rank=0, world_size=1)
        if self._started_megatron:
            parallel_state.initialize_model_parallel(
                parallel.tensor,
                parallel.pipeline,
                context_parallel_size=parallel.context,
                distributed_timeout_minutes=self.spec.config.placement.timeout_seconds / 60,
            )
            # Nothing here is random, but Megatron's recomputation forks the generator, which must therefore exist.
            tensor_parallel.model_parallel_cuda_manual_seed(0)

    def _finish_gradients(self, model: Any, _token_count: Tensor, **options: Any) -> None:
        finalize_model_grads(model, None, **options)
        self._stage.sum_tower_gradients()

    def _run(self, plan: PackPlan, consume: Consumer) -> None:
        if not microbatch_count(plan):
            plan = replace(plan, packs=[FILLER_PACK])
        parallel = self.spec.parallel
        multiple = 2 * parallel.context * parallel.tensor
        learning = torch.is_grad_enabled()

        def forward(remaining: Iterator[Microbatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            microbatch = next(remaining)

            def loss(hidden: Tensor) -> tuple[Tensor, int, dict[str, Any]]:
                # Megatron also expects a count of tokens and a dict of metrics. vlrl uses neither.
                if microbatch.work is None:
                    return hidden[:0].sum(), 0, {}
                scores = self._stage.scores(hidden, microbatch.pack, self._head)
                return consume(scores, microbatch.work), 0, {}

            return model(microbatch), loss

        try:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=microbatches(plan, self._build, multiple, learning),
                model=[self._runnable],
                num_microbatches=microbatch_count(plan),
                seq_length=1,  # This is unused, since the stages tell one another each pack's length.
                micro_batch_size=1,
                forward_only=not learning,
            )
        except torch.OutOfMemoryError as error:
            if self.spec.ranks > 1:
                # The other ranks wait within Megatron's schedule, which cannot be left halfway.
                raise RunError(
                    f"memory ran out on rank {self.rank}; lower train.max_tokens_per_pack, or see vlrl plan. {error}"
                ) from error
            if self.spec.trains:
                # Megatron learns from a pass which gradients to wait for. It must not learn that from half a pass.
                for buckets in self._runnable.bucket_groups:
                    buckets.per_param_grad_ready_counts = {}
            raise

    def _whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        return weights.gather(self._stage, self.family, self._shapes)

    def _save_optimizer(self, folder: Path) -> None:
        self._optimizer.save(folder)

    def _weight_tensors(self) -> list[Tensor]:
        return list(self._stage.parameters())

    def _optimizer_tensors(self) -> list[Tensor]:
        return [*self._optimizer.tensors(), *(buffer.grad_data for buffer in self._runnable.buffers)]


def _destroy_parallel_state() -> None:
    """Megatron only forgets most of its 20 process groups. Each would keep a thread that polls 100 times a second."""
    groups = [group for group in parallel_state._global_process_group_list if group is not None]
    parallel_state.destroy_model_parallel()
    for group in groups:
        with suppress(ValueError):  # Megatron has destroyed this one itself.
            dist.destroy_process_group(group)
