from dataclasses import replace
from functools import partial

import pytest
import torch
from peft import PeftModel

from abbel_cli import TokenBatch
from abbel_cli.core.records import Tokens
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.learner import head
from abbel_cli.learner.hybrid_engine import WeightSync
from abbel_cli.learner.objective import Objective, kl_estimate
from abbel_cli.learner.packing import TrainingSample, pack
from abbel_cli.learner.tree_attention import VarlenLayout, agrees
from abbel_cli.models import attention
from abbel_cli.models.compiling import compiled
from abbel_cli.models.machine import Machine
from abbel_cli.models.probe import AttentionShape
from abbel_cli.training.losses import clipped, cross_entropy
from abbel_cli.util.errors import AbbelError
from tests.support.learning import OBJECTIVE, assert_close, gradients, learner_for, plain_loss, rows
from tests.support.models import ARCHITECTURES, PLAIN, cpu, stock, write_model


def plain_update(learner, source, folder, objective=OBJECTIVE, batch=None):
    """The learner's weights, loaded by the stock libraries, and their loss and gradients there."""
    learner.policy.save(folder)
    model = (
        PeftModel.from_pretrained(stock(source.folder), folder, is_trainable=True)
        if learner.policy.peft
        else stock(folder)
    )
    loss = plain_loss(model.float().eval(), stock(source.folder), batch or rows(), objective)
    loss.backward()
    named = model.named_parameters()
    return loss.item(), {name.removeprefix("base_model.model."): w.grad for name, w in named if w.grad is not None}


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_match_the_plain_reference(tiny, tmp_path, architecture, rank):
    learner = learner_for(tiny(architecture), rank)
    update = learner.backward(rows())
    loss, expected = plain_update(learner, tiny(architecture), tmp_path)
    assert update.loss == pytest.approx(loss, abs=1e-5) and update.kl > 1e-4
    assert_close(gradients(learner), expected)
    assert learner.policy.packs == (architecture not in PLAIN) == (update.computed_tokens < update.batch_tokens / 3)


@pytest.mark.parametrize(("architecture", "rank", "lanes"), [("llama", 0, 2), ("qwen3", 4, 2), ("glm4", 0, 1)])
def test_compiled_passes_match_the_plain_reference(tiny, tmp_path, monkeypatch, architecture, rank, lanes):
    """With one lane, activations are recomputed too."""
    learner = learner_for(
        tiny(architecture), rank, micro_batch=100, stored=10**6 * (lanes - 1), compile=True, lanes=lanes
    )
    assert learner.policy.compiled and learner.accumulator.head.stats is compiled(head._fused_stats)
    stance = torch.compiler.set_stance
    monkeypatch.setattr(torch.compiler, "set_stance", lambda _: stance("fail_on_recompile"))
    update, found = learner.backward(rows()[:5]), gradients(learner)
    loss, expected = plain_update(learner, tiny(architecture), tmp_path, batch=rows()[:5])
    assert update.loss == pytest.approx(loss, abs=1e-5)
    assert_close(found, expected)
    assert learner.backward(rows()[:5]) == update
    assert all(torch.equal(gradient, found[name]) for name, gradient in gradients(learner).items())


def test_a_machine_that_cannot_compile_trains_without(abbel, toy_recipe, monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("No working C++ compiler found")

    for module in ("models.layers", "engines.embedded.decoding"):
        monkeypatch.setattr(f"abbel_cli.{module}.compiled", broken)
    result = abbel("train", toy_recipe, "--compile", "--json")
    assert "without compiled layers (No working C++" in result.err
    assert result.json["loss"] == abbel("train", toy_recipe, "--json").json["loss"]


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("architecture", "layout"), [("qwen3", "blockwise"), ("qwen3_5_text", "varlen")])
@pytest.mark.parametrize(("micro_batch", "lanes"), [(60, 1), (60, 2), (1, 1)])
def test_the_start_of_all_calls_is_computed_once_for_all_micro_batches(
    tiny, tmp_path, rank, architecture, layout, micro_batch, lanes
):
    learner, batch = learner_for(tiny(architecture), rank, micro_batch=micro_batch, lanes=lanes), rows()[:6]
    if layout == "varlen":
        learner.policy._layout = partial(VarlenLayout, kernel=varlen_by_the_book)
    if micro_batch == 1:  # The trunk is now part of the shared start, and the longest row has to be recomputed.
        learner.accumulator.stored_tokens, batch = (
            320,
            [*batch, TrainingSample(Tokens(batch[0].tokens.prompt * 3, [5], [0.0]), 1.0)],
        )
    update = learner.backward(batch)
    assert_close(gradients(learner), plain_update(learner, tiny(architecture), tmp_path, batch=batch)[1])
    assert micro_batch == 1 or update.computed_tokens < sum(map(len, pack(batch, micro_batch, "cpu"))) + 85 * (
        lanes - 1
    )


@pytest.mark.parametrize("batch", [rows()[:6], rows()], ids=["a trunk", "none"])
def test_no_lane_is_the_first_to_use_a_leaf(tiny, monkeypatch, batch):
    """That can deadlock torch. A leaf whose gradient node exists is held by it, and so has a second owner."""
    learner, owners = learner_for(tiny(), micro_batch=60, lanes=2), []
    loss = learner.accumulator._loss

    def counting(tree, weight, references, prefix):
        leaves = [*learner.policy.trainable().values(), *(prefix.leaves() if prefix else [])]
        owners.extend(leaf._use_count() for leaf in leaves)
        return loss(tree, weight, references, prefix)

    monkeypatch.setattr(learner.accumulator, "_loss", counting)
    learner.backward(batch)
    assert min(owners) > 1


def test_forks_one_token_apart_carry_their_recurrent_state(tiny, tmp_path):
    learner = learner_for(tiny("qwen3_5_text"))
    batch = [TrainingSample(Tokens([7] * n, [8, 9][:size], []), n - 2.5) for n in range(1, 6) for size in (1, 2)]
    learner.backward(batch)
    assert_close(gradients(learner), plain_update(learner, tiny("qwen3_5_text"), tmp_path, batch=batch)[1])


def test_importance_weights_match_the_plain_reference(tiny, tmp_path):
    objective = replace(OBJECTIVE, importance=True)
    learner = learner_for(tiny(), objective=objective)
    learner.backward(rows())
    assert_close(gradients(learner), plain_update(learner, tiny(), tmp_path, objective)[1])


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(
    ("micro_batch", "stored", "chunk"), [(1, 10**6, 2**24), (200, 0, 2**24), (4096, 10**6, 3 * 320)]
)
def test_micro_batches_recomputation_and_chunks_do_not_change_the_gradient(tiny, rank, micro_batch, stored, chunk):
    unshard, cut = learner_for(tiny(), rank), learner_for(tiny(), rank, micro_batch=micro_batch, stored=stored)
    cut.accumulator.head.chunk_logits = chunk
    assert cut.backward(rows()[::-1]).loss == pytest.approx(unshard.backward(rows()).loss, abs=1e-6)
    assert_close(gradients(cut), gradients(unshard))


def test_skipping_rows_without_an_advantage_keeps_the_denominator(tiny, tmp_path):
    objective = Objective(clipped)
    learner = learner_for(tiny(), objective=objective)
    update = learner.backward(rows())
    assert update.computed_tokens < learner_for(tiny()).backward(rows()).computed_tokens and update.kl is None
    assert_close(gradients(learner), plain_update(learner, tiny(), tmp_path, objective)[1])


def test_a_belief_trained_twice_is_computed_once_with_the_gradient_of_two_rows(tiny):
    merged, apart = learner_for(tiny()), learner_for(tiny())
    twice = rows()[:2]
    assert merged.backward(twice).computed_tokens == len(twice[0].inputs)
    each = []
    for row in twice:
        apart.backward([row])
        each.append(gradients(apart))
    assert_close(gradients(merged), {name: (each[0][name] + each[1][name]) / 2 for name in each[0]})


def varlen_by_the_book(q, k, v, q_starts, k_starts, q_max, k_max, scale, window, aligned_to_end=True):
    """What FlashAttention documents."""
    outputs = []
    for query, key, value in zip(
        *(x.split(s.diff().tolist()) for x, s in ((q, q_starts), (k, k_starts), (v, k_starts)))
    ):
        assert len(query) <= q_max and len(key) <= k_max
        mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query) if aligned_to_end else 0)
        if window[0] >= 0:
            mask = mask.triu(len(key) - len(query) - window[0])
        heads_first = (x.transpose(0, 1) for x in (query, key, value))
        outputs.append(
            torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        )
    return torch.cat(outputs, 1).transpose(0, 1)


@pytest.mark.parametrize(
    ("architecture", "layout"), [("qwen3", "varlen"), ("windowed", "varlen"), ("qwen3", "fused"), ("gpt_oss", "fused")]
)
def test_the_layouts_for_gpus_match_the_plain_reference(tiny, tmp_path, monkeypatch, architecture, layout):
    learner = learner_for(tiny(architecture))
    monkeypatch.setattr(attention, "suits_matmul", lambda *_: False)
    if layout == "varlen":
        learner.policy._layout = partial(VarlenLayout, kernel=varlen_by_the_book)
    learner.backward(rows())
    assert_close(gradients(learner), plain_update(learner, tiny(architecture), tmp_path)[1])


def test_a_kernel_with_another_causal_mask_is_not_used():
    where = torch.device("cpu"), torch.bfloat16, AttentionShape(1, 32, 32, is_windowed=True, is_fusable=True)
    assert agrees(varlen_by_the_book, *where)
    assert not agrees(partial(varlen_by_the_book, aligned_to_end=False), *where)
    assert not agrees(lambda *args, scale, window: varlen_by_the_book(*args, scale, (window[0] + 1, 0)), *where)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rank", "compile"), [(0, False), (4, False), (0, True)])
def test_bf16_gradients_are_within_rounding(tiny, tmp_path, device, rank, compile):
    objective = replace(OBJECTIVE, kl_coef=0.01)
    machine = cpu("bf16") if device == "cpu" else Machine.detect("bf16")
    learner = learner_for(tiny(), rank, objective, machine=machine, compile=compile, lanes=1 + (device == "cpu"))
    assert learner.policy.compiled == compile
    learner.accumulator.micro_batch_tokens = 60  # So that they share a prefix.
    learner.backward(rows()[:6])
    assert (learner.policy.attention == "blockwise") == (device == "cpu")
    assert_close(gradients(learner), plain_update(learner, tiny(), tmp_path, objective, rows()[:6])[1], 0.08)


@pytest.mark.parametrize(("rank", "compile"), [(0, False), (4, False), (0, True)])
def test_kl_is_zero_before_the_first_update(tiny, rank, compile):
    learner = learner_for(tiny(), rank, machine=cpu("bf16"), moved=False, compile=compile)
    assert learner.backward(rows()).kl <= (1e-12 if compile else 0)


def test_dropout_is_off(tmp_path):
    learner = learner_for(write_model(tmp_path, attention_dropout=0.5, architecture="windowed"), 4, stored=0)
    assert learner.backward(rows()) == learner.backward(rows())


def test_the_logits_held_at_once_do_not_grow_with_the_batch(tiny, monkeypatch):
    """Every vocabulary-sized tensor, in either pass, belongs to one chunk, and none is saved for later."""
    learner, sizes, saved = learner_for(tiny("qwen2")), [], []
    learner.accumulator.head.chunk_logits = 10 * 320
    logits = head.ChunkedHead.logits
    monkeypatch.setattr(head.ChunkedHead, "logits", lambda *args: (sizes.append(len(c[2])) or c for c in logits(*args)))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        learner.backward([TrainingSample(Tokens([1], list(range(300)), []), 1.0)])
    assert sum(sizes) == 600 and max(sizes) == 10
    assert not [shape for shape in saved if len(shape) == 2 and shape[1] == 320]


def test_extreme_log_ratios_have_finite_gradients():
    logprob = torch.tensor([-500.0, 0.0, -500.0, 0.0], requires_grad=True)
    other, advantage = torch.tensor([0.0, -500.0, 0.0, -500.0]), torch.tensor([1.0, 1.0, -1.0, -1.0])
    losses = clipped(TokenBatch(logprob, other, advantage, torch.arange(4)))
    assert losses.tolist() == pytest.approx([0, -1.2, 0.8, 3], abs=1e-6)
    assert kl_estimate(logprob, other).tolist() == [10] * 4
    assert torch.autograd.grad((losses + kl_estimate(logprob, other)).sum(), logprob)[0].isfinite().all()


def test_a_gradient_that_is_not_finite_never_reaches_the_optimizer(tiny):
    learner, bad = learner_for(tiny()), [replace(rows()[0], advantage=float("inf"))]
    before = {name: weight.clone() for name, weight in learner.policy.weights()}
    assert [learner.update(bad).grad_norm for _ in range(2)] == [None, None]
    assert all(torch.equal(weight, before[name]) for name, weight in learner.policy.weights())
    assert not any(tensor.any() for state in learner.optimizer.adam.state.values() for tensor in state.values())
    with pytest.raises(AbbelError, match="not finite"):
        learner.update(bad)


def test_an_empty_batch_changes_nothing(tiny):
    update = learner_for(tiny()).update([])
    assert (update.loss, update.grad_norm, update.entropy, update.trained_tokens) == (0, 0, None, 0)


def test_a_hundred_tiny_steps_in_bf16_track_fp32(tiny):
    moves = []
    for precision in ("fp32", "bf16"):
        learner = learner_for(tiny(), objective=Objective(cross_entropy), machine=cpu(precision), lr=1e-6, moved=False)
        master = learner.optimizer.masters["model.layers.0.mlp.up_proj.weight"]
        before = master.detach().clone()
        for _ in range(100):
            learner.update(rows()[-3:-1])
        moves.append(master.detach() - before)
    assert moves[0].abs().mean() > 5e-5 and (moves[1] - moves[0]).norm() < 0.2 * moves[0].norm()


def test_steps_equal_stock_adamw_with_clipping(tiny, tmp_path):
    learner = learner_for(tiny("qwen2"))
    learner.policy.save(tmp_path)
    model = stock(tmp_path)
    adam = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01)
    for seed in range(3):
        adam.zero_grad()
        plain_loss(model, stock(tiny("qwen2").folder), rows(seed)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        assert learner.update(rows(seed)).grad_norm == pytest.approx(norm.item(), rel=1e-3) and norm > 1
    assert_close(dict(learner.policy.weights()), {name: w.detach() for name, w in model.named_parameters()}, 1e-3)


def test_running_out_of_memory_redoes_the_step_in_smaller_passes(tiny, monkeypatch):
    unshard, squeezed = learner_for(tiny()), learner_for(tiny(), micro_batch=1024)
    forward = squeezed.policy.forward

    def limited(tree, recompute=False, prefix=None):
        if len(tree) > 200 and not recompute:
            raise torch.OutOfMemoryError
        return forward(tree, recompute, prefix)

    monkeypatch.setattr(squeezed.policy, "forward", limited)
    assert squeezed.backward(rows()).loss == pytest.approx(unshard.backward(rows()).loss, abs=1e-6)
    assert squeezed.accumulator.micro_batch_tokens < 1024
    assert_close(gradients(squeezed), gradients(unshard))


def test_running_out_of_memory_never_turns_recomputation_off(tiny):
    accumulator = learner_for(tiny(), micro_batch=2048, stored=100).accumulator
    accumulator.shrink()
    assert (accumulator.micro_batch_tokens, accumulator.stored_tokens) == (1024, 100)


def test_base_weights_are_bit_identical_after_a_hundred_lora_syncs(tiny, tmp_path):
    learner, backend = learner_for(tiny(), 4, machine=cpu("bf16")), EmbeddedBackend(tiny(), cpu("bf16"))
    sync, base = WeightSync(learner.policy, backend, tmp_path), stock(tiny().folder).bfloat16().state_dict()
    for _ in range(100):
        learner.update(rows()[-3:-2])
        sync.push()
    for model in (backend.model, learner.policy.model):
        kept = {name.replace(".base_layer", ""): w for name, w in model.state_dict().items() if "lora_" not in name}
        assert kept.keys() == base.keys() and all(torch.equal(kept[name], base[name]) for name in base)
    assert len(list(tmp_path.iterdir())) == 1


def test_the_optimizers_state_survives_being_saved_in_many_files(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("abbel_cli.learner.optimizer._FILE_BYTES", 50_000)
    saved, loaded = (learner_for(tiny(), machine=cpu("bf16")) for _ in range(2))
    saved.update(rows())
    saved.optimizer.save(tmp_path)
    loaded.optimizer.load(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert [saved.update(rows(n)) for n in (1, 2)] == [loaded.update(rows(n)) for n in (1, 2)]


def test_tied_embeddings_stay_one_parameter(tiny, tmp_path):
    learner, backend = learner_for(tiny()), EmbeddedBackend(tiny(), cpu())
    learner.update(rows())
    WeightSync(learner.policy, backend, tmp_path).push()
    learner.policy.save(tmp_path / "saved")
    restored = learner_for(tiny())
    learner.optimizer.save(tmp_path / "optimizer")
    restored.optimizer.load(tmp_path / "optimizer")
    for model in (learner.policy.model, backend.model, stock(tmp_path / "saved"), restored.policy.model):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model.lm_head.weight, learner.policy.model.lm_head.weight)
