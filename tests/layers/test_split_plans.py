"""Plans of the user's own: what they split, what is refused, and the random numbers inside a split block."""

import copy
import random

import pytest
import torch
from torch import nn

import lightning_lockstep as lockstep
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layers.logits.heads import defer_logits
from lightning_lockstep.layers.slices.exchange import ConnectedLayerRanks
from lightning_lockstep.layers.slices.plans import plan_split
from lightning_lockstep.layers.slices.styles import split_layers
from lightning_lockstep.patches import Patches
from tests.layers import test_logits as logits
from tests.layers.models import (
    assert_trains_like_one_process,
    by_trainer,
    families,
    language_model,
    samples,
    with_lora,
)
from tests.support.oracles import oracle
from tests.support.platforms import everywhere, on
from tests.support.ranks import device, rank, run_ranks, world_size
from tests.support.training import (
    WIDTH,
    Block,
    Net,
    Task,
    assert_like_one_process,
    dataset,
    is_reference,
    make_fabric,
    make_trainer,
    seeded,
    sgd,
    weights,
)

PAIRS = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}


def fit(build, plan=PAIRS, size=2, **options):
    task = seeded(build)
    data = torch.utils.data.DataLoader(dataset(12), 6 // max(world_size() // size, 1))
    make_trainer("fsdp", {"tensor_parallel_size": size, "tensor_parallel_plan": plan, **options}).fit(task, data)
    return weights(task)


def net_of(block):
    net = Net()
    net.blocks = nn.ModuleList([block(), block()])
    return Task(net)


class Flat(Task):
    """Its own `forward` has the pair."""

    def __init__(self):
        super().__init__(nn.Identity())
        self.up, self.down = nn.Linear(4, 9), nn.Linear(9, 2)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Gained(Block):
    def __init__(self):
        super().__init__()
        self.between = nn.PReLU()

    def forward(self, x):
        return x + self.down(self.between(self.up(self.norm(x))))


@pytest.mark.sample(2)
@everywhere
@pytest.mark.parametrize("size", [2, 3])
def test_plans_for_models_of_the_users_own(size):
    ends = {"stem": "colwise_gather_output", "head": " Rowwise_Split_Input "}

    def work():
        return [
            fit(Task, PAIRS | ends if size == 2 else PAIRS, size),
            fit(Flat, {"up": "colwise", "down": "rowwise"}, size),
            fit(lambda: net_of(Gained), PAIRS | {"between": "replicated_with_grad_allreduce"}, size),
            fit(Task, PAIRS, size, auto_wrap_policy={nn.Linear}),
        ]

    assert_like_one_process(size, work)


@families
@on("cpu", "sim", "cuda")
def test_plans_for_models_of_transformers():
    def train(model, plan=None):
        return by_trainer("fsdp", {"tensor_parallel_size": 2, "tensor_parallel_plan": plan}, model, samples(count=8))

    bert = {f"attention.self.{name}": "colwise" for name in ("query", "key", "value")}
    bert |= {"intermediate.dense": "colwise", "output.dense": "rowwise", "word_embeddings": "embedding_colwise"}

    def work():
        return {
            "pairs across modules": train(language_model("bert"), bert),
            "Conv1D": train(language_model("gpt2"), {"mlp.c_fc": "colwise", "mlp.c_proj": "rowwise"}),
            "one of two tied": train(language_model("llama"), {"lm_head": "colwise_gather_output"}),
            "LoRA and a trained head": train(
                with_lora(language_model("qwen3"), "all-linear", modules_to_save=["lm_head"])
            ),
            "LoRA on the ends": train(with_lora(language_model("mistral"), ["embed_tokens", "lm_head"])),
        }

    assert_trains_like_one_process(2, work)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(WIDTH, 13), nn.Linear(WIDTH, 13), nn.Linear(13, WIDTH)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x)).tanh()


@on("cpu", "native")
def test_a_compiled_block_is_one_graph_whose_column_layers_share_their_sum():
    def work():
        compiled = {"compile_units": {"backend": "aot_eager", "fullgraph": True}}
        found, sums = [], []
        for options in ({}, compiled, compiled | {"activation_checkpointing_policy": {Gated}}):
            found.append(fit(lambda: net_of(Gated), PAIRS | {"gate": "colwise"}, **options))
            sums.append(None if is_reference() else ParallelContext.current().world.stats.all_reduce.calls)
        return found, sums

    for found, (eager, compiled, recomputed) in run_ranks(2, work, init=False):
        torch.testing.assert_close(found, oracle(work)[0])
        assert compiled == eager and recomputed <= eager + 2 * 2  # a block may repeat its sum in each step


class Normalising(Block):
    def forward(self, x):
        return x + self.down(self.up(x).softmax(-1))


class TwoHeads(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).view(len(x), 2, 6).softmax(-1).flatten(1))


class SecondReader(Block):
    def forward(self, x):
        wide = self.up(x)
        return x + self.down(wide) + (wide - wide.detach()).mean(-1, keepdim=True)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("activity", torch.zeros(()))

    def forward(self, x):
        wide = self.up(x)
        self.activity += wide.detach().abs().sum()
        return x + self.down(wide)


class OnlyInTraining(Block):
    def forward(self, x):
        wide = torch.nn.functional.dropout(self.up(x), 0.1, self.training)
        return x + self.down(wide.softmax(-1) if self.training else wide)


class OnlyIfAsked(Block):
    def forward(self, x, mixes=False):
        return x + self.down(self.up(x).softmax(-1) if mixes else self.up(x))


class Stashing(Block):
    def forward(self, x):
        wide = self.up(x)
        self.term = wide.abs().mean()
        return x + self.down(wide)


def test_what_the_first_call_of_a_block_does_not_show_is_refused_too():
    def with_loss(block, term):
        task = net_of(block)
        task.loss = lambda batch: Task.loss(task, batch) + term(task.net.blocks[0], batch)
        return task

    def with_patched_head():
        task = Task()
        head = task.net.head
        head.forward = lambda x: nn.Linear.forward(head, x).softmax(-1)
        return task

    def work():
        with pytest.raises(ValueError, match=r"only a slice: it comes from net.blocks.0.up"):
            fit(lambda: with_loss(Stashing, lambda block, batch: block.term))
        with pytest.raises(ValueError, match=r"net.blocks.0 \(OnlyIfAsked\)"):
            fit(lambda: with_loss(OnlyIfAsked, lambda block, batch: block(batch[0].repeat(1, 2), mixes=True).mean()))
        with pytest.raises(ValueError, match=r"cannot split net.head \(Linear\)"):
            fit(with_patched_head, {"head": "colwise_gather_output"})

    run_ranks(2, work, init=False)


@on("cpu", "sim", "cuda")
def test_a_loss_that_depends_on_the_rank_is_refused():
    class OwnTargets(Task):
        def loss(self, batch):
            return super().loss((batch[0], batch[1].roll(rank(), 0)))

    def sampling(block):
        task = net_of(block)
        task.loss = lambda batch: (rank() and torch.rand(3, 2, device=device()), Task.loss(task, batch))[1]
        return task

    def work(build):
        fit(lambda: sampling(Block))  # without dropout it does no harm
        with pytest.raises(lockstep.LockstepError, match="must compute the same loss"):
            fit(build, PAIRS | {"head": "colwise_gather_output"})

    run_ranks(2, work, OwnTargets, init=False)
    run_ranks(2, work, lambda: sampling(Dropping), init=False)


class OneByOne(Task):
    def loss(self, batch):
        block = self.net.blocks[0]
        return block.down(block.up(self.net.stem(batch[0]))).square().mean()


def test_a_plan_that_would_give_other_numbers_is_refused_by_name():
    def work():
        for block, cause in [
            (Normalising, "its output is off by"),
            (TwoHeads, "it raises RuntimeError"),
            (SecondReader, "the gradient of .* is off by"),
            (Gained, "the gradient of between.weight is off by .*'between': 'replicated_with_grad_allreduce'"),
            (Counting, "its buffer activity is off by"),
            (OnlyInTraining, "its output is off by"),
        ]:
            with pytest.raises(ValueError, match=rf"cannot split net.blocks.0 \({block.__name__}\) .*{cause}"):
                fit(lambda: net_of(block))  # noqa: B023
        with pytest.raises(ValueError, match="has split nothing"):
            fit(OneByOne)
        with pytest.raises(ValueError, match=r"layer of net.blocks.0.up.weight, which is to stay whole"):
            fit(Task, ignored_modules="net.blocks.0.up")
        with pytest.raises(ValueError, match=r"Task has no tp_plan.*tensor_parallel_plan=\{"):
            fit(Task, None)
        with pytest.raises(ValueError, match="tensor_parallel_size=3 does not divide the number of ranks, which is 2"):
            fit(Task, size=3)

    run_ranks(2, work, init=False)


def test_fabric_leaves_a_later_module_without_a_plan_whole():
    def work():
        fabric = make_fabric("fsdp", {"tensor_parallel_size": 2, "tensor_parallel_plan": PAIRS})
        torch.manual_seed(0)
        net, critic = Net(), nn.Linear(2, 1)
        optimizer = sgd([*net.parameters(), *critic.parameters()])
        model, judge, optimizer = fabric.setup(net), fabric.setup(critic), fabric.setup_optimizers(optimizer)
        fabric.backward(judge(model(dataset(6).tensors[0])).square().mean())
        optimizer.step()
        return weights(net), weights(critic)

    assert_like_one_process(2, work)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"up": "columnwise"}, "'up' the style 'columnwise', which is unknown"),
        (PAIRS | {"blocks.*.donw": "rowwise"}, r"'blocks.\*.donw' .* matches no module.*'blocks.\d.down'"),
        ({"up": "colwise"}, "blocks.0.up is split as 'colwise', but no module around it has both"),
        ({"norm": "rowwise"}, r"cannot split blocks.0.norm \(LayerNorm\) as 'rowwise': that style is for an nn.Linear"),
        (PAIRS | {"0.up": "rowwise"}, "gives blocks.0.up two styles"),
        ({"head": "colwise_gather_output"}, "head has 2 features, too few"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused_by_name(plan, message):
    with pytest.raises(ValueError, match=message):
        plan_split(Net(), plan, 3)


@families
def test_heads_that_do_not_divide_quantised_weights_and_dora_are_refused_by_name():
    with pytest.raises(
        ValueError, match=r"the 2 attention heads of model.layers.0.self_attn.k_proj. Choose one of 1, 2,"
    ):
        plan_split(language_model("llama"), None, 4)
    with pytest.raises(ValueError, match=r"layers.0.self_attn.q_proj .* DoRA"):
        plan_split(with_lora(language_model("llama"), use_dora=True), None, 2)
    model = language_model("llama")
    model.model.layers[1].mlp.up_proj.weight.quant_state = object()
    with pytest.raises(ValueError, match=r"layers.1.mlp.up_proj .* quantised"):
        plan_split(model, None, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 0}, "whole number"),
        ({"tensor_parallel_size": True}, "whole number"),
        ({"tensor_parallel_plan": PAIRS}, "needs tensor_parallel_size"),
        ({"tensor_parallel_size": 2, "tensor_parallel_plan": ["up"]}, "must give layers their styles"),
        ({"tensor_parallel_size": "2", "tensor_parallel_plan": {"up": "packed_colwise"}}, "unknown here"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, message):
    with pytest.raises(ValueError, match=message):
        lockstep.FSDPStrategy(**arguments)


class Dropping(Block):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.inside, self.outside = nn.Dropout(0.5), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.outside(self.down(self.inside(self.up(self.norm(x)))))


class BesideABranch(Dropping):
    def forward(self, x):
        wide = self.up(self.norm(x))
        is_kept = torch.rand(len(x), 1, device=x.device) > 1e-6  # as stochastic depth, which hardly ever shows
        return x * is_kept + self.outside(self.down(self.inside(wide)))


@pytest.mark.sample(2)
@on("cpu", "sim", "cuda")
@pytest.mark.parametrize("block", [Dropping, BesideABranch])
def test_dropout_keeps_the_replicated_weights_equal(block):
    def train(**options):
        torch.manual_seed(rank())
        task, masks = net_of(block), []
        for layer in (task.net.blocks[1].inside, task.net.blocks[1].outside):
            layer.register_forward_hook(lambda layer, inputs, output: masks.append((output == 0).cpu()))
        data = torch.utils.data.DataLoader(dataset(24), 6)
        make_trainer("fsdp", {"tensor_parallel_size": 2, "tensor_parallel_plan": PAIRS, **options}).fit(task, data)
        own = [each.detach().to_local().cpu() for each in task.net.blocks[0].norm.parameters()]
        return own, {mask.shape[1]: mask for mask in masks[-2:]}, masks[-4:-2], weights(task)

    def work():
        return train(), train(activation_checkpointing_policy={block})[-1]

    ((own, masks, earlier, trained), recomputed), ((others, other_masks, *_), _) = run_ranks(2, work, init=False)
    assert all(map(torch.equal, own, others))
    assert torch.equal(masks[WIDTH], other_masks[WIDTH])
    assert torch.equal(masks[32], other_masks[32]) == (block is BesideABranch)
    assert not any(torch.equal(mask, masks[mask.shape[1]]) for mask in earlier)
    torch.testing.assert_close(recomputed, trained)


def split_outcome(use, ranks):
    """`test_logits.outcome`, on a head whose classes are split. It gives the gradients of the slices."""
    torch.manual_seed(0)
    x = logits.Inputs()
    x.head = nn.Linear(logits.WIDTH, logits.CLASSES, dtype=torch.float64).to(device())
    hidden = torch.randn(logits.ROWS, logits.TOKENS, logits.WIDTH, dtype=torch.float64).to(device()).requires_grad_()
    model = nn.Sequential(copy.deepcopy(x.head))
    split_layers(plan_split(model, {"0": "colwise_gather_output"}, ranks.size), ranks)
    head = model[0]
    head.weight, head.bias = (nn.Parameter(ranks.own_part(each.detach(), 0)) for each in (head.weight, head.bias))
    with Patches() as patches:
        defer_logits([head], lambda use: None, patches)
        result = use(head(hidden), x)
        (result * (torch.randn(result.shape).to(result) + 2)).sum().backward()
    gradients = [
        each.grad + (0 if whole.grad is None else ranks.own_part(whole.grad, 0))
        for each, whole in zip(head.parameters(), x.head.parameters(), strict=True)
    ]
    return [each.detach().cpu() for each in (result + 0, hidden.grad, *gradients)]


def chain(seed):
    def use(values, _):
        dice = random.Random(seed)
        for step in dice.choices(logits.STEPS, k=5):
            values = step(values, dice)
        return values.clone()

    return use


@on("cpu", "sim", "cuda")
def test_any_use_of_logits_with_a_split_vocabulary_is_right():
    uses = logits.CHUNKED | logits.WHOLE | {f"chain {seed}": chain(seed) for seed in range(60)}
    uses["one rank's classes masked"] = lambda z, x: z.masked_fill(
        torch.arange(29).to(x.flat) > 9, -torch.inf
    ).logsumexp(2)
    del uses["second order"]  # it differentiates the whole head
    only_numbers = [
        "mean",
        "smoothed",
        "class weights",
        "capped",
        "gathered",
        "z-loss",
        "entropy",
        "distilled",
        "accuracy",
    ]

    def work():
        context = ParallelContext.start(device(), lockstep.Safeguards.off(), ranks_per_layer=3)
        ranks, gathered = ConnectedLayerRanks(context), context.world.stats.all_gather
        for name, use in uses.items():
            try:
                (result, of_hidden, *of_head), _ = logits.outcome(use, defers=False)
            except (RuntimeError, IndexError, ValueError):
                assert name.startswith("chain")
                continue
            before = gathered.bytes
            expected = [result, of_hidden, *(ranks.own_part(each, 0) for each in of_head)]
            torch.testing.assert_close(split_outcome(use, ranks), expected, msg=lambda text: f"{name}: {text}")  # noqa: B023
            of_slices = logits.ROWS * logits.TOKENS * 10 * 8 * 2
            assert name not in only_numbers or gathered.bytes - before < of_slices, name

    run_ranks(3, work)
