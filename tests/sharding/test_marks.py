"""Code that looks for FSDP2's marks on a module finds none, and so does what it does on one device."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from tests.support.libraries import imports
from tests.support.platforms import on_cpu_and_native
from tests.support.training import Task, assert_like_one_process, is_reference, loader, make_trainer, weights


class Speech(Task):
    def __init__(self, is_sharded_by_hand):
        from transformers import Wav2Vec2Config, Wav2Vec2Model

        front = {"conv_dim": [8], "conv_stride": [1], "conv_kernel": [2], "num_conv_pos_embeddings": 2}
        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
        noise = ("hidden_dropout", "activation_dropout", "attention_dropout", "mask_time_prob")
        config = Wav2Vec2Config(**front, **sizes, **dict.fromkeys(noise, 0.0), layerdrop=0.5, initializer_range=0.3)
        torch.manual_seed(0)
        super().__init__(Wav2Vec2Model(config).train())
        self.is_sharded_by_hand = is_sharded_by_hand
        self.runs = []
        for number, layer in enumerate(self.net.encoder.layers):
            layer.register_forward_hook(lambda *_, number=number: self.runs.append((self.global_step, number)))

    def configure_model(self):
        if self.is_sharded_by_hand and not is_reference():
            for module in (*self.net.encoder.layers, self.net):
                fully_shard(module)

    def loss(self, batch):
        torch.manual_seed(self.global_step)
        return (self(batch[0]).last_hidden_state[:, 0, :2] - batch[1]).square().mean()


@imports("transformers.models.wav2vec2.modeling_wav2vec2")
@pytest.mark.sample(1)
@on_cpu_and_native
@pytest.mark.parametrize("is_sharded_by_hand", [True, False])
def test_layerdrop_skips_the_layers_that_one_process_skips(is_sharded_by_hand):
    def work():
        task = Speech(is_sharded_by_hand)
        make_trainer("fsdp").fit(task, loader())
        assert 0 < len(task.runs) < 3 * len(loader())
        return task.runs, weights(task)

    assert_like_one_process(2, work, atol=1e-4)
