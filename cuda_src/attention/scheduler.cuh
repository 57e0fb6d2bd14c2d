// Numbers the work of a grid: one item for each tile of each head of each sequence.
#pragma once

#include "common/ptx.cuh"

namespace te {

// A sequence's queries, or its keys.
struct Span {
  int start, length;
  int slot;  // how many tiles the sequences before it have
};

struct Sequence {
  Span queries, keys;
};

struct Schedule {
  const Sequence* table;  // from sequences.cu, with an entry past the last; null if none is padded
  u64* counter;
  int sequences, queries, keys;
  int heads;
  int section;  // heads that are worked on together: as many as L2 holds
  int run;  // tiles of keys that each of them takes in its turn, which share their queries in L2
};

struct Work : Sequence {
  int sequence, head;
  int tile;  // negative when no work is left
};

// Within a section, the tiles that a causal mask leaves the most to do come first, so that the last
// blocks end together. Those are the last tiles of queries, and the first of keys.
template <class Cfg, bool kOverKeys>
class Scheduler {
 public:
  TE_DEVICE explicit Scheduler(const Schedule& schedule) : s_(schedule) {}

  TE_DEVICE Sequence sequence(int index) const {
    if (s_.table) return s_.table[index];
    return {{0, s_.queries, index * ceil_div(s_.queries, Cfg::kQueryTile)},
            {0, s_.keys, index * ceil_div(s_.keys, Cfg::kKeyTile)}};
  }

  TE_DEVICE int count() const { return slot(s_.sequences) * s_.heads; }

  TE_DEVICE Work work(int id) const {
    if (id >= count()) return {.tile = -1};
    // Sequences of one length are taken as a single one, with the heads of all.
    const int first = s_.table ? holder(id / s_.heads) : 0;
    const int heads = s_.table ? s_.heads : s_.heads * s_.sequences;
    const u32 tiles = slot(first + 1) - slot(first), within = id - slot(first) * s_.heads;
    const u32 base = within / tiles / s_.section * s_.section, rest = within - base * tiles;
    const u32 width = lesser<u32>(s_.section, heads - base);
    // The section's heads take turns. `turn` is the first tile of this round, and the last round
    // may be short. Each head's tiles keep their order, which a deterministic sum relies on.
    const u32 run = kOverKeys ? s_.run : 1, turn = rest / width / run * run;
    const u32 length = kOverKeys ? lesser(run, tiles - turn) : 1, place = rest - turn * width;
    const u32 head = base + place / length, rank = turn + place % length;
    const int index = first + head / s_.heads;
    return {sequence(index), index, int(head % s_.heads), int(kOverKeys ? rank : tiles - 1 - rank)};
  }

  // The next number that no block has taken. The last of all `draws` leaves the counter at zero.
  TE_DEVICE int draw(int draws) const {
    const int id = ptx::atomic_add(s_.counter, 1);
    if (id == draws - 1) *s_.counter = 0;
    return id;
  }

  // For blocks that stay until the work runs out.
  TE_DEVICE Work next() const { return work(draw(count() + gridDim.x)); }

 private:
  TE_DEVICE int slot(int index) const {
    return kOverKeys ? sequence(index).keys.slot : sequence(index).queries.slot;
  }

  // The sequence that has this tile.
  TE_DEVICE int holder(int tile) const {
    int low = 0;
    for (int high = s_.sequences; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (slot(middle) <= tile ? low : high) = middle;
    }
    return low;
  }

  const Schedule& s_;
};

}  // namespace te
