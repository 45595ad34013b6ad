// The state pass: for each chunk in turn, n = u - w @ S, and then S = decay * S + k.T @ (fade * n).
//
// The columns of a state do not mix, so a unit of work is 64 of them, for one head of one sequence,
// and blocks take units in turn. The unit's state stays in the unified buffers of the block's
// vector cores, half in each, for the whole sequence. The cube makes both products. It can reach
// only global memory, where the output stage needs each chunk's state anyway.
#pragma once

#include "csrc/gated_delta_rule/ascend/tiles.h"

namespace tilewright::gated_delta_rule {

// Both kinds of core walk the same units and chunks.
class StatePass {
 public:
  TILEWRIGHT_AICORE StatePass(const StatePassParams& params, Core core) : p_(params), core_(core) {}

 protected:
  using StateStored = FromVectors<0>;
  using RecallStored = FromCube<1>;
  using ValuesStored = FromVectors<2>;
  using UpdateStored = FromCube<3>;

  struct Unit {
    int64_t state;       // among [sequences, heads]
    int64_t begin, end;  // among [chunks, heads], in steps of `heads`
    int column;
  };

  TILEWRIGHT_AICORE int strips() const { return p_.sizes.value_dim / kTile; }
  TILEWRIGHT_AICORE int64_t units() const {
    return int64_t{p_.sequences} * p_.sizes.heads * strips();
  }

  TILEWRIGHT_AICORE Unit unit(int64_t index) const {
    const int64_t heads = p_.sizes.heads, state = index / strips();
    const int64_t sequence = state / heads, head = state % heads;
    return {state, chunks_before(sequence) * heads + head,
            chunks_before(sequence + 1) * heads + head, static_cast<int>(index % strips()) * kTile};
  }

  TILEWRIGHT_AICORE Floats state_in(Address stack, int64_t index, Unit unit) const {
    return stacked(stack, index, p_.sizes.value_dim, p_.sizes.key_dim).from(unit.column);
  }

  // w @ S, the faded new values, and their product with the keys, each with V first.
  TILEWRIGHT_AICORE Floats recall() const { return scratch(p_.scratch, core_, 0); }
  TILEWRIGHT_AICORE Floats faded() const { return scratch(p_.scratch, core_, 1); }
  TILEWRIGHT_AICORE Floats update() const {
    return scratch(p_.scratch, core_, 2, p_.sizes.key_dim);
  }

  const StatePassParams& p_;
  const Core core_;

 private:
  // Counts only those in the window.
  TILEWRIGHT_AICORE int chunks_before(int64_t sequence) const {
    const int chunks = look_up<int32_t>(p_.chunk_offsets, sequence) - p_.first_chunk;
    return least(greatest(chunks, 0), p_.sizes.chunks);
  }
};

class StatePassOnCube : StatePass {
 public:
  using StatePass::StatePass;

  TILEWRIGHT_AICORE void run() {
    for (int64_t index = core_.block; index < units(); index += core_.blocks) {
      const Unit u = unit(index);
      for (int64_t chunk = u.begin; chunk < u.end; chunk += p_.sizes.heads) advance(u, chunk);
    }
  }

 private:
  TILEWRIGHT_AICORE void advance(Unit unit, int64_t chunk) {
    const int key_dim = p_.sizes.key_dim;
    StateStored::receive();
    const Floats w = stacked(p_.w, chunk, kTile, key_dim);
    cube_.add_product<kTile>(state_in(p_.states, chunk, unit), w, key_dim);
    cube_.store(recall());
    RecallStored::send();

    ValuesStored::receive();
    for (int key = 0; key < key_dim; key += kTile) {
      cube_.add_product<kTile>(faded(), stacked(p_.keys, chunk, key_dim, kTile).from(key), kTile);
      cube_.store(update().from(0, key));
    }
    UpdateStored::send();
  }

  Cube<kTile, kTile> cube_;
};

class StatePassOnVector : StatePass {
 public:
  using StatePass::StatePass;

  TILEWRIGHT_AICORE void run() {
    for (int64_t index = core_.block; index < units(); index += core_.blocks) {
      const Unit u = unit(index);
      if (u.begin >= u.end) continue;
      read_state(state_in(p_.running, u.state, u));
      for (int64_t chunk = u.begin; chunk < u.end; chunk += p_.sizes.heads) {
        write_state(state_in(p_.states, chunk, u));
        StateStored::send();
        find_new_values(u, chunk);
        update_state(chunk);
      }
      write_state(state_in(p_.running, u.state, u));
    }
  }

 private:
  using State = Vecs<HalfPort, float, kHalf, kTile, kMaxKeyTiles>;
  using Values = Vecs<State, float, kHalf, kTile>;
  using Product = Vecs<Values, float, kHalf, kTile>;
  using Fades = Vecs<Product, float, 1, kTile>;

  TILEWRIGHT_AICORE int key_tiles() const { return p_.sizes.key_dim / kTile; }
  TILEWRIGHT_AICORE Floats own(Floats matrix, int tile = 0) const {
    return matrix.from(core_.half * kHalf, tile * kTile);
  }

  TILEWRIGHT_AICORE void read_state(Floats from) {
    for (int tile = 0; tile < key_tiles(); ++tile) port_.read(State::at(tile), own(from, tile));
  }

  TILEWRIGHT_AICORE void write_state(Floats to) {
    for (int tile = 0; tile < key_tiles(); ++tile) port_.write(own(to, tile), State::at(tile));
  }

  TILEWRIGHT_AICORE void find_new_values(Unit unit, int64_t chunk) {
    const auto values = Values::at();
    const int value_dim = p_.sizes.value_dim;
    port_.read(values, own(stacked(p_.u, chunk, value_dim, kTile).from(unit.column)));
    port_.read(Fades::at(), stacked(p_.between, chunk, kTile, kTile).from(kTile - 1));
    RecallStored::receive();
    port_.read(Product::at(), own(recall()));
    subtract(values, values, Product::at());
    port_.write(own(stacked(p_.new_values, chunk, value_dim, kTile).from(unit.column)), values);
    scale_columns(values, Fades::at());
    port_.write(own(faded()), values);
    ValuesStored::send();
  }

  TILEWRIGHT_AICORE void update_state(int64_t chunk) {
    const float decay = look_up<float>(p_.since_start, chunk * kTile + kTile - 1);
    for (int tile = 0; tile < key_tiles(); ++tile) scale(State::at(tile), decay);
    UpdateStored::receive();
    for (int tile = 0; tile < key_tiles(); ++tile) {
      port_.read(Product::at(), own(update(), tile));
      add(State::at(tile), State::at(tile), Product::at());
    }
  }

  HalfPort port_;
};

}  // namespace tilewright::gated_delta_rule
