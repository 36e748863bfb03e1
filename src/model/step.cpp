#include "model/step.h"

#include <algorithm>

#include "core/arena.h"

namespace switchglu::model {

StepSize StepSize::of(std::span<const Piece> pieces) {
  StepSize size;
  for (const Piece& piece : pieces) {
    const auto count = static_cast<int>(piece.ids.size());
    if (count == 1 && size.singles == size.tokens) ++size.singles;
    size.tokens += count;
    size.stretches += ceil_div(count, kPageTokens);
    size.draws += piece.draw ? 1 : 0;
    size.pages += static_cast<int>(piece.pages.size());
    size.penalized +=
        static_cast<int>(piece.penalty.repeated.size() + piece.penalty.suppressed.size());
  }
  return size;
}

Step::Step(void* buffer, const StepSize& step_size) : size(step_size) {
  Arena arena(buffer);
  ids = arena.take<int>(size.tokens);
  tokens = arena.take<Rotation::Token>(size.tokens);
  stretches = arena.take<Stretch>(size.stretches);
  drawing_rows = arena.take<int>(size.draws);
  draws = arena.take<Draw>(size.draws);
  penalties = arena.take<Penalties::Row>(size.penalized > 0 ? size.draws : 0);
  lists = arena.take<int>(std::int64_t{size.pages} + size.penalized);
  bytes = arena.used();
}

void Step::fill(std::span<const Piece> pieces) const {
  StepSize done;
  for (const Piece& piece : pieces) {
    const auto count = static_cast<int>(piece.ids.size());
    for (int i = 0; i < count; ++i, ++done.tokens) {
      const int position = piece.position + i;
      if (i % kPageTokens == 0) {
        stretches[done.stretches++] = {done.tokens, std::min(count - i, kPageTokens), position,
                                       done.pages};
      }
      ids[done.tokens] = piece.ids[i];
      tokens[done.tokens] = {position, piece.pages[position / kPageTokens]};
    }
    if (const std::optional<Draw> draw = piece.draw) {
      drawing_rows[done.draws] = done.tokens - 1;
      if (size.penalized > 0) {
        const auto& [repetition_penalty, repeated, suppressed] = piece.penalty;
        penalties[done.draws] = {size.pages + done.penalized, static_cast<int>(repeated.size()),
                                 static_cast<int>(suppressed.size()), repetition_penalty};
        for (const std::span<const int> list : {repeated, suppressed}) {
          std::ranges::copy(list, lists + size.pages + done.penalized);
          done.penalized += static_cast<int>(list.size());
        }
      }
      draws[done.draws++] = *draw;
    }
    for (const int page : piece.pages) lists[done.pages++] = page;
  }
}

}  // namespace switchglu::model
