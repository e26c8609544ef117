#include "src/serving/engine.h"

#include <algorithm>

namespace mpkc {
namespace {

constexpr uint32_t kDefaultStepsALaunch = 64;
constexpr size_t kInboxRoom = 1024;  // This many requests may arrive during a launch. Others wait for the next.

// A page is lost to the prefix cache when a later key takes its entry, so there are many more entries than pages.
uint64_t key_entries_for(uint64_t kv_pages) { return std::min<uint64_t>(256 * kv_pages, 1 << 22); }

}  // namespace

Engine::Engine(Session& session, const mpkc_options& options)
    : session_(session),
      step_rows_(std::min(options.step_rows ? options.step_rows : kNone, session.blob.max_rows())),
      steps_a_launch_(options.steps_a_launch ? options.steps_a_launch : kDefaultStepsALaunch),
      kv_pool_(session.kv_pages(), key_entries_for(session.kv_pages())),
      mailbox_(platform::allocate_mapped(sizeof(Mailbox))),
      serving_(platform::allocate(sizeof(Serving))),
      kept_(session.allocate(uint64_t(session.kv_pages()) * sizeof(KeptSequence))),
      adjustments_(session.allocate(session.adjustment_bytes())) {
  // A window page's key is the number of a KV page plus one, and each such key has an entry of its own.
  if (session.window_pages()) window_pool_.emplace(session.window_pages(), session.kv_pages() + 1ull);
  if (const uint64_t bytes = session.history_bytes()) histories_ = session.allocate(bytes);
  if (const uint64_t bytes = session.ngram_bytes()) ngrams_ = platform::allocate(bytes);
  if (!session.group) {  // A group has these in its symmetric memory.
    page_table_ = session.allocate(session.blob.page_table_bytes());
    sampled_logits_ = session.allocate(uint64_t(kMaxSampledRows) * session.blob.model.vocabulary * 4);
  }
  new (mailbox_.get()) Mailbox{};
  mailbox().statistics.free_pages = session.kv_pages();
}

Engine::~Engine() {
  publish(mailbox().stop, 1u);
  publish(mailbox().abort, 1u);
  ring();
}

std::shared_ptr<Job> Engine::add(const Submission& submission) {
  const auto job = std::make_shared<Job>(pool_, submission);
  // A launch that has run out of work might or might not see this request. So the request waits for the next launch,
  // and requests that are submitted together to an idle model are always scheduled alike.
  const auto open = [](const auto& other) { return other->open(); };
  inbox_open_ = inbox_open_ && mailbox().arrivals < inbox_capacity_ && std::any_of(jobs_.begin(), jobs_.end(), open);
  jobs_.push_back(job);
  if (inbox_open_) {
    inbox()[mailbox().arrivals] = &job->record;
    publish(mailbox().arrivals, mailbox().arrivals + 1);
    ring();
  }
  return job;
}

void Engine::raise_order(Job& job, Order order) {
  if (job.record.order < order) {
    publish(job.record.order, order);
    if (order == Order::kDrop) publish(mailbox().drops, mailbox().drops + 1);
    ring();
  }
}

void Engine::cancel(Job& job) {
  if (job.open()) raise_order(job, Order::kCancel);
}

void Engine::drop(uint64_t sequence) {
  for (const auto& job : jobs_) {
    if (job->record.sequence == sequence) raise_order(*job, Order::kDrop);
  }
}

void Engine::collect() {
  if (!running_) return;
  try {
    has_kernel_ended_ = has_kernel_ended_ || background_.finished();
    const bool failed = has_kernel_ended_ && !acquire(mailbox().ended_well);
    // Even after its own failure, this rank listens first, because another rank's failure is the likelier cause.
    const bool ended = session_.group ? session_.group->have_finished(has_kernel_ended_ && !failed) : has_kernel_ended_;
    if (!ended && !failed) return;
    if (failed) fail_jobs(session_.read_failure(background_.stream()), false);
  } catch (const Error& error) {
    publish(mailbox().abort, 1u);
    background_.await_end();
    fail_jobs(error, true);
  }
  running_ = inbox_open_ = false;
}

// The kernel's state is lost, the KV of kept sequences with it. Waiting jobs go on, unless the fault may repeat
// forever. The ranks of a split model can't start afresh.
void Engine::fail_jobs(const Error& cause, bool waiting_too) {
  const Error error = session_.group ? session_.group->report(cause) : cause;
  const auto started = [](const auto& job) { return job->open() && job->record.stage != Stage::kWaiting; };
  waiting_too |= session_.group || std::none_of(jobs_.begin(), jobs_.end(), started);
  for (const auto& job : jobs_) {
    if (!waiting_too && job->record.stage == Stage::kWaiting) continue;
    if (job->open()) job->failure.emplace(error);
    job->record.stage = Stage::kReleased;
  }
  last_failure_.emplace(error);
  afresh_ = true;
}

void Engine::keep_running(uint32_t max_steps) {
  collect();
  if (running_) return;
  forget_ended_jobs();
  const auto can_run = [](const auto& job) { return job->open() && !job->awaits_mask(); };
  if (std::none_of(jobs_.begin(), jobs_.end(), can_run)) return;
  last_failure_.reset();
  try {
    launch(max_steps ? max_steps : steps_a_launch_);
  } catch (const Error& error) {
    fail_jobs(error, true);
  }
}

void Engine::forget_ended_jobs() {
  const auto ended = [](const auto& job) {
    return job->record.stage == Stage::kReleased || (job->record.stage == Stage::kWaiting && !job->open());
  };
  jobs_.erase(std::remove_if(jobs_.begin(), jobs_.end(), ended), jobs_.end());
}

void Engine::fill_inbox() {
  if (inbox_capacity_ < jobs_.size() + kInboxRoom) {
    inbox_ = platform::allocate_mapped(2 * (jobs_.size() + kInboxRoom) * sizeof(Record*));
    inbox_capacity_ = 2 * (jobs_.size() + kInboxRoom);
  }
  mailbox().arrivals = 0;
  for (const auto& job : jobs_) {
    if (job->record.stage == Stage::kWaiting) inbox()[mailbox().arrivals++] = &job->record;
  }
}

void Engine::start_afresh() {
  const auto serving = std::make_unique<Serving>();
  serving->statistics = mailbox().statistics;
  serving->draft_totals = mailbox().draft_totals;
  serving->page_counts.free = session_.kv_pages();
  serving->window_page_counts.free = session_.window_pages();
  serving->states.count = session_.states();
  std::fill(std::begin(serving->epochs), std::end(serving->epochs), session_.steps_before);
  platform::upload(serving_.get(), serving.get(), sizeof(Serving), background_.stream());
  if (ngrams_) platform::fill(ngrams_.get(), 0, session_.ngram_bytes(), background_.stream());
  kv_pool_.reset(background_.stream());
  if (window_pool_) window_pool_->reset(background_.stream());
}

void Engine::launch(uint32_t max_rounds) {
  // Only the planner knows how many steps a drafter adds.
  const uint32_t max_steps = session_.kernel.drafting ? kNone : max_rounds;
  if (session_.group) session_.group->announce(max_steps);
  fill_inbox();
  if (afresh_) start_afresh();
  Launch arguments = session_.prepare_launch(afresh_, background_.stream());
  arguments.max_steps = max_steps;
  arguments.max_rounds = max_rounds;
  arguments.histories = reinterpret_cast<int32_t*>(histories_.get());
  arguments.ngrams = reinterpret_cast<uint64_t*>(ngrams_.get());
  arguments.serving = reinterpret_cast<Serving*>(serving_.get());
  arguments.mailbox = &mailbox();
  arguments.inbox = inbox();
  if (!session_.group) {
    arguments.page_table = reinterpret_cast<int32_t*>(page_table_.get());
    arguments.sampled_logits = reinterpret_cast<float*>(sampled_logits_.get());
  }
  arguments.kv_pool = kv_pool_.arrays();
  if (window_pool_) arguments.window_pool = window_pool_->arrays();
  arguments.adjustments = reinterpret_cast<uint32_t*>(adjustments_.get());
  arguments.kept = reinterpret_cast<KeptSequence*>(kept_.get());
  arguments.max_batch = session_.kernel.max_batch;
  // In one step, each request may read one entry of the pool of states and write another.
  if (session_.states()) arguments.max_batch = std::min<int32_t>(arguments.max_batch, session_.states() / 2);
  arguments.step_rows = step_rows_;
  mailbox().ended_well = mailbox().abort = 0;
  background_.launch(session_.kernel, session_.blocks(), arguments);
  running_ = inbox_open_ = true;
  has_kernel_ended_ = afresh_ = false;
  ++launches_;
}

Statistics Engine::statistics() const {
  const Statistics& reported = mailbox().statistics;
  return {acquire(reported.steps),        acquire(reported.wide_steps),  acquire(reported.rows),
          acquire(reported.preemptions),  acquire(reported.evictions),   acquire(reported.free_pages),
          acquire(reported.cached_pages), acquire(reported.expert_reads)};
}

DraftTotals Engine::draft_totals() const {
  const DraftTotals& reported = mailbox().draft_totals;
  return {acquire(reported.rounds), acquire(reported.drafted), acquire(reported.accepted)};
}

uint64_t Engine::count(Stage stage) const {
  return std::count_if(jobs_.begin(), jobs_.end(),
                       [&](const auto& job) { return job->open() && acquire(job->record.stage) == stage; });
}

}  // namespace mpkc
