import pytest
from media_cases import image_encoder, text_encoder


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    return {
        "text": text_encoder(tmp_path_factory.mktemp("text-encoder")),
        "images": image_encoder(tmp_path_factory.mktemp("image-encoder")),
    }


@pytest.fixture(params=["text", "images", "sound"])
def medium(request):
    return request.param
