#include "engine/mtp_drafts.h"

#include <algorithm>

namespace switchglu::engine {

namespace {

/// Returns the chunk of a task's next tokens, which end ahead of position `end`.
Chunk catch_up(const MtpTask& task, int end) {
  return {.ids = std::span(task.sequence->ids).subspan(task.position + 1, end - task.position),
          .position = task.position,
          .allocation = &task.sequence->allocation,
          .hidden_row = task.hidden_row};
}

/// Takes the tokens that no draft follows, and a prompt's but its last, through a pass that ends at
/// their keys and values. Its cost does not grow with the context.
void append_keys(ModelRunner& runner, std::span<MtpTask> tasks) {
  std::vector<Chunk> chunks;
  for (MtpTask& task : tasks) {
    const int cached = task.sequence->cached;
    if (task.drafts > 0 && cached - task.position <= ShortTiles::kMaxTokens) continue;
    const int count =
        chunks.emplace_back(catch_up(task, task.drafts > 0 ? cached - 1 : cached)).count();
    task.position += count;
    task.hidden_row += count;
  }
  if (!chunks.empty()) runner.run_mtp_head(chunks);
}

/// Returns the chunk that gives a task's next token. All of a draft has its first token's
/// penalties, if the pass has the `penalty_words` left for them.
Chunk chunk_of(const MtpTask& task, int& penalty_words) {
  const Sequence& sequence = *task.sequence;
  const std::span<const int> draft = sequence.draft.tokens;
  Chunk chunk = draft.empty() ? catch_up(task, sequence.cached)
                              : Chunk{.ids = draft.last(1),
                                      .position = task.position,
                                      .allocation = &sequence.allocation,
                                      .hidden_row = task.hidden_row};
  Penalty penalty = sequence.sampling.penalty();
  if (penalty.words() > penalty_words) penalty = {};
  penalty_words -= penalty.words();
  chunk.samples = {{sequence.sampling.params(static_cast<int>(draft.size())), penalty}};
  return chunk;
}

}  // namespace

void draft_with_mtp_head(ModelRunner& runner, std::vector<MtpTask> tasks) {
  append_keys(runner, tasks);
  std::erase_if(tasks, [](const MtpTask& task) { return task.drafts == 0; });
  while (!tasks.empty()) {
    std::vector<Chunk> chunks(tasks.size());
    int penalty_words = runner.largest_step().penalty_words;
    std::ranges::transform(tasks, chunks.begin(),
                           [&](const MtpTask& task) { return chunk_of(task, penalty_words); });
    auto sampled = runner.run_mtp_head(chunks).tokens.begin();

    int rows = 0;
    for (auto chunk = chunks.begin(); MtpTask& task : tasks) {
      const int count = chunk++->count();
      task.position += count;
      rows += count;
      task.hidden_row = rows - 1;
      const int token = *sampled++;
      ++task.sequence->draft.head_passes;
      task.drafts = token == Sample::kNoToken ? 0 : task.drafts - 1;
      if (token != Sample::kNoToken) task.sequence->draft.tokens.push_back(token);
    }
    std::erase_if(tasks, [](const MtpTask& task) { return task.drafts == 0; });
  }
}

}  // namespace switchglu::engine
