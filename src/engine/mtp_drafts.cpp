#include "engine/mtp_drafts.h"

#include <algorithm>

namespace switchglu::engine {

namespace {

/// Returns a task's chunk of the next pass. All of a draft has its first token's penalties, if the
/// pass has the `penalty_words` left for them.
Chunk chunk_of(const MtpTask& task, int& penalty_words) {
  const Sequence& sequence = *task.sequence;
  const std::span<const int> draft = sequence.draft.tokens;
  Chunk chunk{
      .ids =
          draft.empty()
              ? std::span(sequence.ids).subspan(task.position + 1, sequence.cached - task.position)
              : draft.last(1),
      .position = task.position,
      .allocation = &sequence.allocation,
      .hidden_row = task.hidden_row};
  if (task.drafts == 0) return chunk;
  Penalty penalty = sequence.sampling.penalty();
  if (penalty.words() > penalty_words) penalty = {};
  penalty_words -= penalty.words();
  chunk.samples = {{sequence.sampling.params(static_cast<int>(draft.size())), penalty}};
  return chunk;
}

}  // namespace

void draft_with_mtp_head(ModelRunner& runner, std::vector<MtpTask> tasks) {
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
      const int token = task.drafts > 0 ? *sampled++ : Sample::kNoToken;
      task.drafts = token == Sample::kNoToken ? 0 : task.drafts - 1;
      if (token != Sample::kNoToken) task.sequence->draft.tokens.push_back(token);
    }
    std::erase_if(tasks, [](const MtpTask& task) { return task.drafts == 0; });
  }
}

}  // namespace switchglu::engine
