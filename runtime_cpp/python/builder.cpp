#include "python/builder.h"

#include <spawn.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <map>
#include <random>
#include <regex>
#include <set>
#include <sstream>

#include "src/artifact/file.h"

namespace mpkc {
namespace {

namespace fs = std::filesystem;
using Command = std::vector<std::string>;

// Returns all that the command printed.
std::string run_command(Command command, const std::string& folder, const Command& more) {
  command.insert(command.end(), more.begin(), more.end());
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) fail(MPKC_BUILD_FAILED, "can't open a pipe: ", std::strerror(errno));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addchdir_np(&actions, folder.c_str());
  for (int stream : {STDOUT_FILENO, STDERR_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  pid_t child;
  const int refusal = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  std::string output;
  char chunk[4096];
  for (ssize_t got; (got = read(ends[0], chunk, sizeof chunk)) > 0 || (got < 0 && errno == EINTR);) {
    if (got > 0) output.append(chunk, got);
  }
  close(ends[0]);
  if (refusal) fail(MPKC_BUILD_FAILED, "can't start ", command[0], ": ", std::strerror(refusal));
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status == -1) fail(MPKC_BUILD_FAILED, "can't learn how ", command[0], " ended, while SIGCHLD is ignored");
  if (!status) return output;
  const std::string how = WIFSIGNALED(status) ? join(" was ended by signal ", WTERMSIG(status)) : " failed";
  fail(MPKC_BUILD_FAILED, command[0], how, ":\n", output.substr(0, 4000));
}

// The digest is 128-bit FNV-1a.
class Digest {
 public:
  void add(const std::string& text) {
    for (unsigned char byte : join(text.size(), ":", text)) state_ = (state_ ^ byte) * ((Wide(1) << 88) + 0x13B);
  }
  std::string name() const { return join(std::hex, uint64_t(state_ >> 64), "-", uint64_t(state_)); }

 private:
  using Wide = unsigned __int128;
  Wide state_ = Wide(0x6C62272E07BB0142) << 64 | 0x62B821756295C58D;
};

// Returns a file's text without its comments. Line breaks stay, because line numbers can reach the object.
std::string read_code(const fs::path& path) {
  const File file(path);
  std::string text(file.size(), 0);
  file.read(text.data(), 0, text.size());
  if (text.find("R\"") != text.npos) return text;  // A raw string could hold anything.

  std::string code;
  for (size_t at = 0; at < text.size();) {
    size_t end = at + 1;
    const bool is_line_comment = text.compare(at, 2, "//") == 0;
    if (is_line_comment || text.compare(at, 2, "/*") == 0) {
      end = std::min(text.find(is_line_comment ? "\n" : "*/", at + 2), text.size());
      if (!is_line_comment) end = std::min(end + 2, text.size());
      code += ' ';
      if (text[end - 1] == '\\') code += '\\';  // The comment continues on the next line.
      code.append(std::count(text.begin() + at, text.begin() + end, '\n'), '\n');
    } else {
      // After a digit, an apostrophe separates digits and starts no literal.
      const bool follows_digit = at && std::isxdigit(static_cast<unsigned char>(text[at - 1]));
      if (text[at] == '"' || (text[at] == '\'' && !follows_digit)) {
        while (end < text.size() && text[end] != text[at] && text[end] != '\n') end += text[end] == '\\' ? 2 : 1;
        end = std::min(end + 1, text.size());
      }
      code.append(text, at, end - at);
    }
    at = end;
  }
  return code;
}

// Adds a file to the digest, and each file of the job that it includes, directly or not. An #include counts even if an
// #if skips it. Asking the compiler instead would preprocess the system's headers on every build.
void add_with_includes(Digest& digest, const BuildJob& job, const fs::path& file, std::set<fs::path>& seen) {
  if (!seen.insert(file).second) return;
  const std::string code = read_code(job.folder / file);
  digest.add(file);
  digest.add(code);
  static const std::regex directive(R"(\s*#\s*include\s*(?:["<]([^">]+)[">])?)");
  std::istringstream lines(code);
  for (std::string line; std::getline(lines, line);) {
    std::smatch match;
    if (!std::regex_search(line, match, directive, std::regex_constants::match_continuous)) continue;
    // A macro names the file, so its contents are unknown and no cached object may be used.
    if (!match[1].matched) digest.add(join(std::random_device()()));
    std::vector<fs::path> places = {file.parent_path()};
    places.insert(places.end(), job.include_folders.begin(), job.include_folders.end());
    for (const fs::path& place : places) {
      const fs::path header = (place / match[1].str()).lexically_normal();
      if (fs::is_regular_file(job.folder / header)) add_with_includes(digest, job, header, seen);
    }
  }
}

// The result appears whole or not at all, so neither a killed build nor two at once spoil it.
void produce(const fs::path& result, const Command& command, const std::string& folder, Command inputs) {
  const fs::path partial =
      result.parent_path() / join(".partial-", std::random_device()(), result.extension().string());
  inputs.insert(inputs.end(), {"-o", partial});
  try {
    run_command(command, folder, inputs);
    fs::rename(partial, result);
  } catch (...) {
    std::remove(partial.c_str());
    throw;
  }
}

// Deletes what killed builds have left, objects that no build has used for a month, and then the least recently used
// objects beyond the size limit. Files of the last day stay, because a running build may be about to link them.
void evict(const fs::path& cache) {
  constexpr std::chrono::hours kMinAge(24), kMaxAge(30 * 24);
  constexpr uintmax_t kMaxBytes = uintmax_t(2) << 30;
  static const std::regex object_name(R"([0-9a-f]{8,16}-[0-9a-f]{8,16}\.o)");
  const auto now = fs::file_time_type::clock::now();
  std::error_code gone;  // Another build may delete the same files.
  std::multimap<fs::file_time_type::duration, fs::path> objects_by_age;
  for (const auto& entry : fs::directory_iterator(cache)) {
    const std::string name = entry.path().filename();
    const auto written = entry.last_write_time(gone);
    if (gone) continue;
    if (name.rfind(".partial-", 0) == 0 && now - written > kMinAge) fs::remove(entry, gone);
    if (std::regex_match(name, object_name)) objects_by_age.emplace(now - written, entry.path());
  }
  uintmax_t total_bytes = 0;
  for (const auto& [age, object] : objects_by_age) {
    const uintmax_t bytes = fs::file_size(object, gone);
    if (gone) continue;
    total_bytes += bytes;
    if (age > kMaxAge || (age > kMinAge && total_bytes > kMaxBytes)) fs::remove(object, gone);
  }
}

int build(const BuildJob& job) {
  const fs::path folder = fs::absolute(job.folder), cache = fs::absolute(job.cache);
  fs::create_directories(cache);
  Command compile = job.compile;
  for (const std::string& include : job.include_folders) compile.push_back("-I" + include);
  Digest common;
  for (const std::string& compiler : job.compilers) common.add(run_command({compiler}, folder, {"--version"}));
  for (const std::string& word : compile) common.add(word);
  for (const std::string& setting : job.environment) common.add(setting);

  Command objects;
  std::vector<std::future<void>> running;
  for (const std::string& source : job.sources) {
    Digest digest = common;
    std::set<fs::path> seen;
    add_with_includes(digest, job, source, seen);
    const fs::path object = cache / (digest.name() + ".o");
    objects.push_back(object);
    std::error_code absent_or_read_only;
    fs::last_write_time(object, fs::file_time_type::clock::now(), absent_or_read_only);  // This marks it as used.
    if (fs::exists(object)) continue;
    running.push_back(std::async(std::launch::async, [=] { produce(object, compile, folder, {"-c", source}); }));
  }
  evict(cache);
  for (std::future<void>& compilation : running) compilation.get();
  if (!job.output.empty()) produce(folder / job.output, job.link, folder, objects);
  return running.size();
}

}  // namespace

int build_library(const BuildJob& job) {
  try {
    return build(job);
  } catch (const fs::filesystem_error& error) {
    fail(MPKC_BUILD_FAILED, "the build can't use ", error.path1(), ": ", error.code().message());
  }
}

}  // namespace mpkc
