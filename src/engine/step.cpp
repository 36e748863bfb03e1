#include "engine/step.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/arena.h"

namespace switchglu::engine {

Step::Size Step::Size::of(std::span<const Chunk> chunks, bool splits_short_tiles) {
  Size size;
  for (const Chunk& chunk : chunks) {
    const int count = chunk.count();
    ++size.batch.sequences;
    if (count == 1 && size.batch.decode_tokens == size.batch.tokens) ++size.batch.decode_tokens;
    ShortTiles& short_tiles = size.batch.short_tiles;
    if (count <= ShortTiles::kMaxTokens && short_tiles.tokens == size.batch.tokens)
      short_tiles.add(count, chunk.position + count);
    size.batch.tokens += count;
    size.batch.token_tiles = splits_short_tiles ? short_tiles.tokens : size.batch.decode_tokens;
    size.batch.tile_count +=
        size.batch.token_tiles == size.batch.tokens ? count : ceil_div(count, kPageTokens);
    const auto samples = static_cast<int>(chunk.samples.size());
    size.samples += samples;
    size.batch.logit_count += samples + chunk.scored;
    size.pages +=
        static_cast<int>(chunk.allocation->pages.size() + chunk.allocation->window_pages.size());
    for (const SampleRow& row : chunk.samples) size.penalty_words += row.penalty.words();
    size.has_log_probs |= chunk.top != LogProbs::kUnwanted;
    size.has_draft_slots |= !chunk.draft_slots.empty();
  }
  return size;
}

Step::Step(void* buffer, const Size& step_size, const nn::Decoder& decoder)
    : size(step_size), batch(step_size.batch) {
  Arena arena(buffer);
  batch.ids = arena.take<int>(batch.tokens);
  batch.segment_list = arena.take<Segment>(batch.sequences);
  batch.token_segments = arena.take<int>(batch.tokens);
  if (size.has_draft_slots) batch.draft_slots = arena.take<int>(batch.tokens);
  if (decoder.is_mtp_head()) batch.hidden_rows = arena.take<int>(batch.tokens);
  const auto take_paging = [&] {
    return nn::Paging{arena.take<RopeAppend::Token>(batch.tokens),
                      arena.take<QueryTile>(batch.tile_count)};
  };
  batch.full = take_paging();
  if (decoder.spec().window < kMaxContext) batch.windowed = take_paging();
  batch.ngrams =
      arena.take<std::byte>(batch.tokens * static_cast<std::int64_t>(decoder.ngram_bytes()));
  batch.logit_rows = arena.take<int>(batch.logit_count);
  sampling = arena.take<SamplingParams>(size.samples);
  penalties = arena.take<Penalties::Row>(size.penalty_words > 0 ? size.samples : 0);
  log_probs = arena.take<LogProbs::Row>(size.has_log_probs ? batch.logit_count : 0);
  batch.page_tables = arena.take<int>(std::int64_t{size.pages} + size.penalty_words);
  bytes = arena.used();
}

void Step::fill(std::span<const Chunk> chunks, const nn::Decoder& decoder) const {
  int token = 0;
  int tile = 0;
  int page = 0;
  for (int number = 0; const Chunk& chunk : chunks) {
    const Segment segment{token, chunk.count(), chunk.position, chunk.allocation->slot, page};
    const int tile_tokens = token < batch.token_tiles ? 1 : kPageTokens;
    const auto add_paging = [&](const nn::Paging& paging, std::span<const int> pages) {
      for (int i = 0; i < segment.count && !pages.empty(); ++i) {
        const int position = segment.position + i;
        paging.positions[token + i] = {position, pages[position / kPageTokens]};
        if (i % tile_tokens == 0) {
          paging.tiles[tile + i / tile_tokens] = {
              token + i, std::min(segment.count - i, tile_tokens), position, page};
        }
      }
      for (const int each : pages) batch.page_tables[page++] = each;
    };
    add_paging(batch.full, chunk.allocation->pages);
    add_paging(batch.windowed, chunk.allocation->window_pages);
    std::ranges::copy(chunk.ids, batch.ids + token);
    if (batch.draft_slots != nullptr) {
      batch.draft_slots[token] = segment.slot;
      std::ranges::copy(chunk.draft_slots, batch.draft_slots + token + 1);
    }
    if (batch.hidden_rows != nullptr)
      std::iota(batch.hidden_rows + token, batch.hidden_rows + token + segment.count,
                chunk.hidden_row);
    std::fill_n(batch.token_segments + token, segment.count, number);
    batch.segment_list[number++] = segment;
    decoder.look_up_ngrams(batch, segment, chunk.sequence);
    token += segment.count;
    tile += ceil_div(segment.count, tile_tokens);
  }
  fill_logit_rows(chunks);
}

void Step::fill_logit_rows(std::span<const Chunk> chunks) const {
  int word = size.pages;
  const auto append = [&](auto list) {
    if (!list.empty()) std::memcpy(batch.page_tables + word, list.data(), list.size_bytes());
    word += static_cast<int>(list.size_bytes() / sizeof(int));
    return static_cast<int>(list.size());
  };
  int sample = 0;
  int scored = size.samples;
  for (int first = 0; const Chunk& chunk : chunks) {
    for (int i = 0; i < chunk.scored; ++i, ++scored) {
      batch.logit_rows[scored] = first + chunk.first_scored - chunk.position + i;
      if (size.has_log_probs) log_probs[scored] = {chunk.top, chunk.targets[i]};
    }
    first += chunk.count();
    for (auto row = first - static_cast<int>(chunk.samples.size());
         const auto& [params, penalty] : chunk.samples) {
      batch.logit_rows[sample] = row++;
      sampling[sample] = params;
      if (size.has_log_probs) log_probs[sample] = {chunk.top};
      if (size.penalty_words > 0) {
        penalties[sample] = {word,
                             append(penalty.repeated),
                             append(penalty.biased),
                             append(penalty.suppressed),
                             append(penalty.allowed),
                             penalty.repetition_penalty};
      }
      ++sample;
    }
  }
}

}  // namespace switchglu::engine
