"""Counter-based RNG (Philox4x32-10): a draw depends only on the image's key and the counter."""

import numpy as np

from fissure.engine.kernels.registry import Record, device_function

Words = tuple[np.uint64, np.uint64, np.uint64, np.uint64]

# Numba widens 32-bit products instead of wrapping them, so words are stored as uint64 and masked.
_WORD_MASK, _WORD_BITS = np.uint64(0xFFFFFFFF), np.uint64(32)
_MULTIPLIER_0, _MULTIPLIER_1 = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEP_0, _KEY_STEP_1 = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)

STRIPES, PROPOSAL, NOISE = range(3)
"""Stream IDs, which separate the draws of one step. NOISE uses its own value and all greater ones."""


@device_function
def compute_philox(counter: Words, key: np.uint64) -> Words:
    word_0, word_1, word_2, word_3 = counter
    key_0, key_1 = key & _WORD_MASK, key >> _WORD_BITS
    for _ in range(10):
        product_0, product_1 = _MULTIPLIER_0 * word_0, _MULTIPLIER_1 * word_2
        word_0, word_1, word_2, word_3 = (
            (product_1 >> _WORD_BITS) ^ word_1 ^ key_0,
            product_1 & _WORD_MASK,
            (product_0 >> _WORD_BITS) ^ word_3 ^ key_1,
            product_0 & _WORD_MASK,
        )
        key_0, key_1 = (key_0 + _KEY_STEP_0) & _WORD_MASK, (key_1 + _KEY_STEP_1) & _WORD_MASK
    return word_0, word_1, word_2, word_3


@device_function
def draw_words(slot_state: Record, stream: int, step: int, element: int) -> Words:
    """Return four random 32-bit words for the key in `slot_state`."""
    return compute_philox(
        (np.uint64(step), np.uint64(element), np.uint64(stream), np.uint64(0)), slot_state["key"]
    )


@device_function
def draw_index(word: np.uint64, bound: int) -> np.int32:
    """Map `word` to a uniform integer from 0 to `bound - 1`."""
    return np.int32((word * np.uint64(bound)) >> _WORD_BITS)


@device_function
def draw_uniform(word: np.uint64) -> np.float32:
    """Map `word` to a uniform float in [0, 1)."""
    return np.float32(draw_index(word, 2**24)) / np.float32(2**24)


@device_function
def draw_sign(word: np.uint64) -> np.float32:
    return np.float32(2 * draw_index(word, 2) - 1)
