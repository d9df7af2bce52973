import pytest

from demask.v1 import inference_pb2 as pb
from demask_router.tokenizer import ModelTokenizer
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary


@pytest.fixture(scope="session")
def tokenizer():
    return ModelTokenizer(
        Vocabulary(Checkpoint(None)).files(), pb.ModelInfo(mask_id=1, stop_token_ids=[0, 2])
    )
