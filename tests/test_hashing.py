import numpy as np
import xxhash

from latentcache.hashing import ID, IdLookup, digest_rows


def test_rows_hash_as_their_bytes_do():
    numbers, ids = np.arange(12, dtype="<i4").reshape(6, 2), np.frombuffer(bytes(range(96)), ID)
    expected = [xxhash.xxh3_128_digest(b"salt" + n.tobytes() + i.tobytes()) for n, i in zip(numbers, ids, strict=True)]
    assert digest_rows(b"salt", numbers, ids).tolist() == expected


def test_lookup_agrees_with_a_list_even_on_ids_that_nearly_collide():
    chance = np.random.default_rng(0)

    def draw(count):
        return (chance.random((count, 16)) < 0.1).astype(np.uint8).view(ID).ravel()

    for count in (0, 1, 300):
        stored, asked = draw(count), draw(500)
        listed = stored.tolist()
        assert IdLookup(stored).find(asked).tolist() == [listed.index(i) if i in listed else -1 for i in asked.tolist()]
