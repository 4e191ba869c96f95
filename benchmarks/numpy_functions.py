"""Functions as people write them in NumPy. Each takes the namespace first, so JAX can run it."""

import math


def rms_norm(np, x, w):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-5) * w


def layer_norm(np, x, w):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w


def softmax(np, x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def gelu(np, x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def cross_entropy(np, logits, labels):
    peak = logits.max(-1)
    total = np.log(np.exp(logits - peak[:, None]).sum(-1)) + peak
    return (total - logits[np.arange(labels.shape[0]), labels]).mean()


def mlp(np, x, first, second):
    return np.maximum(x @ first, 0) @ second


def attention(np, q, k, v):
    scores = q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5
    causal = np.tril(np.ones((q.shape[-2], k.shape[-2]), bool))
    return softmax(np, np.where(causal, scores, -np.inf)) @ v


def rotary(np, x, angles):
    a, b = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def distances(np, x, centers):
    return ((x[:, None] - centers) ** 2).sum(-1)


def nearest_center(np, x, centers):
    return distances(np, x, centers).argmin(-1)


def spelled_product(np, a, b):
    return (a[:, :, None] * b).sum(1)


def bilinear(np, x, w, y):
    return np.einsum("bi,ij,bj->b", x, w, y, optimize=True)


def gravity(np, places, masses):
    offsets = places - places[:, None]
    squares = (offsets**2).sum(-1) + 0.01
    return (offsets * (masses / (squares * np.sqrt(squares)))[..., None]).sum(1)


def laplacian(np, u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def diffusion(np, u):
    return u + 0.1 * (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1))


def blur(np, image):
    padded, (h, w) = np.pad(image, 1, mode="edge"), image.shape
    return sum(padded[i : i + h, j : j + w] for i in range(3) for j in range(3)) / 9


def max_pool(np, x):
    n, h, w = x.shape
    return x.reshape(n, h // 2, 2, w // 2, 2).max((2, 4))


def running_sum(np, x):
    return np.cumsum(x, axis=-1)


# The shape of each argument. A number alone stands for that many labels.
SHAPES = {
    rms_norm: [(1024, 1000), (1000,)],
    layer_norm: [(1024, 1000), (1000,)],
    softmax: [(1024, 1000)],
    gelu: [(1024, 1000)],
    cross_entropy: [(1024, 1000), 1024],
    mlp: [(256, 384), (384, 512), (512, 384)],
    attention: [(8, 256, 64)] * 3,
    rotary: [(16, 512, 128), (512, 64)],
    distances: [(2048, 64), (100, 64)],
    nearest_center: [(2048, 64), (100, 64)],
    spelled_product: [(200, 256), (256, 300)],
    bilinear: [(1024, 256), (256, 200), (1024, 200)],
    gravity: [(700, 3), (700,)],
    laplacian: [(1024, 1000)],
    diffusion: [(1024, 1000)],
    blur: [(1024, 1000)],
    max_pool: [(64, 128, 120)],
    running_sum: [(1024, 1000)],
}
