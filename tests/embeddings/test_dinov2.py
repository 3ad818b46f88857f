import numpy as np

from fairad.embeddings.dinov2 import Dinov2Embedder


def test_dinov2_embedding_matches_timm():
    import timm
    import torch
    from torchvision.transforms.v2.functional import normalize

    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    embedder = Dinov2Embedder("small", device="cpu")
    (embedding,) = embedder.compute_embeddings(embedder.preprocess_image(pixels)[None])

    reference_network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    batch = normalize(torch.tensor(pixels).permute(2, 0, 1)[None] / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.no_grad():
        (tokens,) = reference_network.forward_features(batch)
    expected_embedding = torch.cat([tokens[0], tokens[1:].mean(dim=0)])
    np.testing.assert_allclose(embedding, expected_embedding, atol=1e-3)
