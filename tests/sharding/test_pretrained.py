"""`load_pretrained` against Transformers' `from_pretrained`."""

import json
import random
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import lightning_lockstep as lockstep
from lightning_lockstep.layout import Box
from lightning_lockstep.sharding.setup.tensor_sources import SourceRecorder
from lightning_lockstep.sharding.setup.weight_files import SavedTensor, list_tensors
from lightning_lockstep.torch_compat import local_tensor
from tests.support import families
from tests.support.libraries import imports
from tests.support.platforms import everywhere, on_cpu_and_native
from tests.support.ranks import in_process, launch, rank, run_ranks
from tests.support.scenarios import run_scenarios
from tests.support.training import Net, make_fabric, shard, weights

with_transformers = imports(*(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mixtral")))

LLAMA = "LlamaForCausalLM"
MIXTRAL = "MixtralForCausalLM"
USUAL_FAMILIES = [MIXTRAL, "Qwen3MoeForCausalLM", "LlavaForConditionalGeneration"]
OTHER_FAMILIES = """
    AriaForConditionalGeneration BartForConditionalGeneration BertForMaskedLM CLIPModel DeepseekV3ForCausalLM
    Dinov2Model Ernie4_5_MoeForCausalLM Gemma3ForConditionalGeneration Glm4MoeForCausalLM GPT2LMHeadModel
    GPTNeoXForCausalLM GptOssForCausalLM GraniteMoeForCausalLM Inkling2LoopForCausalLM JambaForCausalLM
    JinaEmbeddingsV3Model Kimi_K25ForConditionalGeneration MiniMaxM2ForCausalLM Mistral3ForConditionalGeneration
    NemotronHForCausalLM NomicBertModel OlmoeForCausalLM PaliGemmaForConditionalGeneration PhimoeForCausalLM
    Qwen2_5_VLForConditionalGeneration Qwen2MoeForCausalLM Qwen3NextForCausalLM Qwen3VLMoeForConditionalGeneration
    T5ForConditionalGeneration ViTForImageClassification Wav2Vec2ForCTC WhisperForConditionalGeneration
""".split()  # noqa: SIM905


def save(folder, class_name, edit=None, **changes):
    """Write a tiny model on rank 0. `edit` maps the saved tensors to others."""
    if dist.is_initialized():
        dist.barrier()
    if rank() == 0:
        families.tiny(class_name, **changes).save_pretrained(folder, max_shard_size="1GB" if edit else "40KB")
        if edit:
            file = folder / "model.safetensors"
            save_file({key: value.clone() for key, value in edit(load_file(file)).items()}, file, {"format": "pt"})
    if dist.is_initialized():
        dist.barrier()
    return folder


def on_meta(class_name, folder, options=None, **changes):
    with torch.device("meta"):
        model = families.build(class_name, **changes)
        lockstep.load_pretrained(model, folder, **options or {})
    if version("transformers").startswith("4."):  # it cannot rebuild the buffers that are not saved
        for name, buffer in families.build(class_name, **changes).named_buffers():
            layer, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(layer), attribute, buffer)
    return model


def assert_like_from_pretrained(model, folder, new=(), **options):
    """`new` are the beginnings of the names that are not read from the files."""
    theirs = lockstep.unshard(model).from_pretrained(folder, **options)
    got, expected = (
        {name: value.cpu() for name, value in tensors.items() if not name.startswith(new)}
        for tensors in (dict(each.named_buffers()) | each.state_dict() for each in (model, theirs))
    )
    torch.testing.assert_close(got, expected, atol=0, rtol=0, check_dtype=False)
    assert dict(model.named_parameters()).keys() == dict(theirs.named_parameters()).keys()  # the same ones are tied


def read_family(folder, class_name):
    save(folder, class_name)
    assert_like_from_pretrained(shard(on_meta(class_name, folder)), folder)


@with_transformers
@everywhere
def test_renamed_and_fused_weights_stream_into_uneven_shards(tmp_path):
    def work():
        for class_name in USUAL_FAMILIES:
            read_family(tmp_path / class_name, class_name)

    run_ranks(3, work)


@with_transformers
@pytest.mark.slow
@pytest.mark.parametrize("class_name", OTHER_FAMILIES)
def test_other_families(tmp_path, class_name):
    import transformers

    if not hasattr(transformers, class_name):
        pytest.skip("It came with a later version of Transformers.")
    run_ranks(2, read_family, tmp_path, class_name)


def legacy_names(folder):
    def rename(state):
        old = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[key] for key in state}
        assert old.keys() != state.keys()
        return old

    save(folder, "BertForMaskedLM", rename)
    assert_like_from_pretrained(shard(on_meta("BertForMaskedLM", folder)), folder)


def a_base_model_from_one_with_a_head(folder):
    save(folder, MIXTRAL)
    assert_like_from_pretrained(shard(on_meta("MixtralModel", folder)), folder)


def a_new_head_on_a_base_model(folder):
    save(folder, "MixtralModel")
    assert_like_from_pretrained(shard(on_meta("MixtralForSequenceClassification", folder)), folder, "score.")


def a_head_of_another_size(folder):
    name, options = "LlamaForSequenceClassification", {"ignore_mismatched_sizes": True}
    save(folder, name)
    with pytest.raises(ValueError, match=r"score.weight has the shape \(5, 32\), but .*ignore_mismatched_sizes"):
        on_meta(name, folder, num_labels=5)
    model = shard(on_meta(name, folder, options, num_labels=5))
    assert_like_from_pretrained(model, folder, "score.", num_labels=5, **options)


def a_tied_weight_under_its_other_name(folder):
    def rename(state):
        return {key.replace("model.embed_tokens", "lm_head"): value for key, value in state.items()}

    save(folder, LLAMA, rename, tie_word_embeddings=True)
    assert_like_from_pretrained(shard(on_meta(LLAMA, folder, tie_word_embeddings=True)), folder)


def weights_that_only_the_configuration_ties(folder):
    save(folder, LLAMA, tie_word_embeddings=False)
    model = shard(on_meta(LLAMA, folder, tie_word_embeddings=True))
    assert_like_from_pretrained(model, folder, tie_word_embeddings=True)


def a_pickle(folder):
    if rank() == 0:
        model = families.tiny(LLAMA, tie_word_embeddings=True)
        model.config.save_pretrained(folder)
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    dist.barrier()
    assert_like_from_pretrained(shard(on_meta(LLAMA, folder, tie_word_embeddings=True)), folder)


def the_index_of_a_variant(folder):
    if rank() == 0:
        families.tiny(MIXTRAL).half().save_pretrained(folder, variant="fp16", max_shard_size="40KB")
    dist.barrier()
    model = shard(on_meta(MIXTRAL, folder / "model.safetensors.index.fp16.json"))
    assert_like_from_pretrained(model, folder, variant="fp16")


def a_model_that_is_sharded_already_and_has_run(folder):
    save(folder, MIXTRAL)
    model = shard(families.build(MIXTRAL), sharding_strategy="SHARD_GRAD_OP").eval()
    tokens = torch.arange(12).view(2, 6)
    with torch.no_grad():
        model(tokens)
        lockstep.load_pretrained(model, folder)
        torch.testing.assert_close(model(tokens).logits, families.tiny(MIXTRAL).eval()(tokens).logits)


def a_model_inside_a_module_of_ones_own(folder):
    save(folder, MIXTRAL, lambda state: {f"text.{key}": state[key] for key in state} | {"scale": torch.ones(3)})
    with torch.device("meta"):
        outer = nn.ModuleDict({"text": families.build(MIXTRAL)})
        outer.scale = nn.Parameter(torch.zeros(3))
    lockstep.load_pretrained(outer, folder)
    expected = families.tiny(MIXTRAL).state_dict(prefix="text.") | {"scale": torch.ones(3)}
    torch.testing.assert_close(weights(shard(nn.Sequential(outer))[0]), dict(expected), atol=0, rtol=0)


@with_transformers
@on_cpu_and_native
def test_other_layouts(tmp_path):
    scenarios = [
        legacy_names,
        a_base_model_from_one_with_a_head,
        a_new_head_on_a_base_model,
        a_head_of_another_size,
        a_tied_weight_under_its_other_name,
        weights_that_only_the_configuration_ties,
        a_pickle,
        the_index_of_a_variant,
        a_model_that_is_sharded_already_and_has_run,
        a_model_inside_a_module_of_ones_own,
    ]

    def work():
        for scenario in scenarios:
            run_scenarios([scenario], tmp_path / scenario.__name__)

    run_ranks(2, work)


@with_transformers
@on_cpu_and_native
def test_it_may_be_called_inside_lightnings_init_module(tmp_path):
    def work():
        fabric = make_fabric("fsdp")
        for class_name, ties in ((MIXTRAL, False), (LLAMA, True)):
            folder = save(tmp_path / class_name, class_name, tie_word_embeddings=ties)
            with fabric.init_module(empty_init=True):
                model = families.build(class_name, tie_word_embeddings=ties)
                lockstep.load_pretrained(model, folder)
            fabric.setup(model)
            assert_like_from_pretrained(model, folder)

    run_ranks(2, work, init=False)


@with_transformers
def test_a_rank_reads_only_its_own_rows(tmp_path, monkeypatch):
    read, sizes = SavedTensor.read, []
    monkeypatch.setattr(SavedTensor, "read", lambda saved, box: sizes.append(box.numel) or read(saved, box))

    def work():
        model = shard(on_meta(MIXTRAL, save(tmp_path, MIXTRAL)))
        assert sum(sizes) == sum(local_tensor(parameter).numel() for parameter in model.parameters())

    run_ranks(3, work)


@with_transformers
@everywhere
def test_rank_0_reads_for_the_ranks_that_lack_the_files(tmp_path):
    tied = {"tie_word_embeddings": True}

    def work():
        save(tmp_path, MIXTRAL, **tied)
        on_this_node = tmp_path if rank() < 2 else tmp_path / "absent"
        assert_like_from_pretrained(shard(on_meta(MIXTRAL, on_this_node, **tied)), tmp_path)
        if rank() == 2:  # real weights would not be filled later
            with pytest.raises(FileNotFoundError):
                lockstep.load_pretrained(families.build(MIXTRAL), on_this_node)

    run_ranks(3, work)


@on_cpu_and_native
@pytest.mark.parametrize("keys", [(["weight"], ["weight", "bias"]), ([], ["weight"])])
def test_ranks_that_find_different_tensors_all_stop(keys):
    def work():
        layer = nn.Linear(2, 2, device="meta")
        if keys[rank()]:
            save_file({key: nn.Linear(2, 2).state_dict()[key] for key in keys[rank()]}, f"{rank()}.safetensors")
            lockstep.load_pretrained(layer, f"{rank()}.safetensors")
        shard(layer)

    assert all("for only one of rank 0 and rank 1" in each.error for each in launch(2, work))


@with_transformers
def test_what_cannot_be_read_is_named(tmp_path):
    def work():
        save(tmp_path, MIXTRAL, lambda state: {key: state[key] for key in state if ".experts.3.w1" not in key})
        with pytest.raises(ValueError, match=r"cannot make .*gate_up_proj .* files are complete"):
            on_meta(MIXTRAL, tmp_path)

        save(tmp_path, LLAMA, lambda state: state)
        resized = on_meta(LLAMA, tmp_path)
        resized.lm_head.weight = nn.Parameter(torch.empty(60, 32, device="meta"))
        with pytest.raises(ValueError, match=r"lm_head.weight has the shape .* resized on the meta device"):
            shard(resized)

    run_ranks(1, work)


@with_transformers
@everywhere
def test_a_conversion_that_does_arithmetic_runs_on_whole_tensors(tmp_path):
    def work():
        from transformers.conversion_mapping import register_checkpoint_conversion_mapping
        from transformers.core_model_loading import Transpose, WeightConverter

        class Centre(Transpose):
            def convert(self, *args, **kwargs):
                return {key: value - value.max() for key, value in super().convert(*args, **kwargs).items()}

        save(tmp_path, LLAMA, lambda state: {key.replace("up_proj", "raw"): state[key] for key in state})
        table = [WeightConverter("raw.weight", "up_proj.weight", [Centre(0, 0)])]
        register_checkpoint_conversion_mapping("llama", table, overwrite=True)
        model = shard(on_meta(LLAMA, tmp_path))
        assert weights(model)["model.layers.1.mlp.up_proj.weight"].max() == 0
        assert_like_from_pretrained(model, tmp_path)

    run_ranks(2, work)


def test_files_that_will_not_do_are_named(tmp_path):
    state = Net().state_dict()
    save_file(state, tmp_path / "a.safetensors")
    save_file(state, tmp_path / "b.safetensors")
    with pytest.raises(ValueError, match=r"Both .*a\.safetensors and b\.safetensors have"):
        lockstep.load_pretrained(Net(), tmp_path)

    (tmp_path / "b.safetensors").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"b\.safetensors is damaged"):
        lockstep.load_pretrained(Net(), tmp_path)

    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match="cannot be read in parts"):
        lockstep.load_pretrained(Net(), tmp_path)

    state["head.qweight"] = state.pop("head.weight").int()
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(ValueError, match=r"is quantised: it has head\.qweight, and lacks head\.weight"):
        lockstep.load_pretrained(Net(), tmp_path, strict=False)


@on_cpu_and_native
def test_a_fault_in_one_ranks_rows_stops_every_rank(tmp_path):
    last_row_differs = torch.tensor([[0.0, 0], [0, 1]])
    save_file({"0.weight": torch.zeros(2, 2), "1.weight": last_row_differs}, tmp_path / "model.safetensors")

    def work():
        net = nn.Sequential(*(nn.Linear(2, 2, bias=False, device="meta") for _ in range(2)))
        net[1].weight = net[0].weight
        lockstep.load_pretrained(net, tmp_path)
        shard(net)

    assert all("one tensor in the module, but their saved values differ" in each.error for each in launch(2, work))


def rearrange(tensors, seed):
    """A random chain of what conversions do, to tensors of one shape."""
    choose = random.Random(seed)
    for _ in range(5):
        shape = tensors[0].shape
        dim, other = choose.randrange(len(shape)), choose.randrange(len(shape))
        steps = [
            lambda tensors: [torch.cat(tensors, dim)],  # noqa: B023
            lambda tensors: [torch.stack(tensors, dim)],  # noqa: B023
            lambda tensors: [each.transpose(dim, other) for each in tensors],  # noqa: B023
            lambda tensors: [each.contiguous() for each in tensors],
            lambda tensors: [each.reshape(shape[::-1]) for each in tensors],  # noqa: B023
        ]
        if shape[dim] % 2 == 0:
            steps.append(lambda tensors: [half for each in tensors for half in each.chunk(2, dim)])  # noqa: B023
        tensors = choose.choice(steps)(tensors)
    return tensors[-1]


def test_any_box_of_a_recorded_conversion_has_the_values_of_the_real_one(tmp_path):
    real = {str(index): part.clone() for index, part in enumerate(torch.arange(144.0).view(3, 4, 2, 6))}
    save_file(real, tmp_path / "model.safetensors")
    saved = list_tensors(tmp_path)

    def work():
        for seed in range(200):
            recorder = SourceRecorder()
            stand_ins = [recorder.stand_in(saved[key], torch.float32) for key in real]
            with recorder:
                result = rearrange(stand_ins, seed)
            expected = rearrange(list(real.values()), seed)
            choose = random.Random(seed)
            spans = [sorted(choose.sample(range(size + 1), 2)) for size in expected.shape]
            box = Box(tuple(start for start, _ in spans), tuple(end - start for start, end in spans))
            assert torch.equal(recorder.source_of(result).read(box), box.view(expected)), seed

    in_process(work)
