#include "data/samples/samples.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "data/samples/data_folder.h"
#include "data/samples/data_format.h"
#include "data/samples/hdf5_ids.h"
#include "data/samples/helper.h"
#include "data/samples/json_row.h"
#include "data/samples/padding.h"
#include "data/samples/selection.h"
#include "data/samples/text_reader.h"
#include "data/tokenizer/tokenizer.h"

namespace shardpress {
namespace {

// Plain text is tokenized this much at a time, which bounds the memory.
constexpr Index kPassageBytes = 16 << 20;

// Several times what real text needs, so that a passage this long per token fills a window.
constexpr Index kAmpleBytesPerToken = 16;
// The memory that a byte takes on its way to token ids.
constexpr Index kBytesPerTextByte = 12;

/// Which ends of a document a text reaches.
struct Ends {
  bool start = true;
  bool end = true;
};

Tokenizer load_tokenizer(const SampleRequest& request) {
  if (std::optional<Tokenizer> tokenizer = Tokenizer::of_model(request.model))
    return std::move(*tokenizer);
  throw InputError(request.model / "tokenizer.json",
                   fmt::format("is missing, but {} holds text", request.data.string()),
                   "add it, or the model's tokenizer.model, tiktoken.model, tekken.json, or "
                   "vocab.json and merges.txt; or give JSON Lines "
                   R"(of token ids: {"input_ids": [...]})");
}

class SampleReader {
 public:
  explicit SampleReader(const SampleRequest& request)
      : request_(request), of_file_(request), selection_(request), padding_(request) {}

  void read(const Path& path) {
    if (selection_.is_complete()) return;
    of_file_.data = path;
    const InputFile file(path);
    TextReader reader(file);
    const DataFormat format = detect_format(file);
    if (format == DataFormat::kHdf5) {
      read_hdf5();
    } else if (format == DataFormat::kTable) {
      read_table();
    } else if (format == DataFormat::kJsonLines) {
      read_rows(reader);
    } else if (format == DataFormat::kJsonArray) {
      read_array(reader);
    } else if (is_far_more_than_needed(file)) {
      read_chosen_passages(reader);
    } else {
      read_stream(reader);
    }
    has_plain_text_ |= format == DataFormat::kPlainText;
    longest_text_ = std::max(longest_text_, reader.longest());
  }

  Samples finish() && {
    padding_.finish();
    Samples samples = std::move(selection_).finish();
    if (has_plain_text_ && tokenizer_ && request_.starts_every_window) start_windows(samples.rows);
    samples.reading_bytes =
        kBytesPerTextByte * longest_text_ + (tokenizer_ ? tokenizer_->memory_bytes() : 0);
    if (tokenizer_ && !tokenizer_->start_tokens().empty()) {
      samples.lack_start_token = std::ranges::none_of(samples.rows, [&](const Sample& row) {
        return row.front() == tokenizer_->start_tokens().front();
      });
    }
    return samples;
  }

 private:
  // Text that has been through a chat template spells out its own start token.
  void add_start(Sample& ids) const {
    const Sample& start = tokenizer_.value().start_tokens();
    if (std::ranges::mismatch(start, ids).in1 != start.end())
      ids.insert(ids.begin(), start.begin(), start.end());
  }

  void start_windows(std::vector<Sample>& windows) const {
    for (Sample& window : windows) {
      add_start(window);
      window.resize(std::min(std::ssize(window), request_.length));
    }
  }

  [[nodiscard]] Index ample_bytes() const { return kAmpleBytesPerToken * request_.length; }

  // Measures the decoded text, so that the way the file was saved does not change the samples.
  [[nodiscard]] bool is_far_more_than_needed(const InputFile& file) const {
    if (request_.purpose != Purpose::kCalibration || !request_.count) return false;
    constexpr Index kStep = Index{64} << 10;
    Index bytes = 0;
    for (TextReader reader(file); const auto passage = reader.next_passage(kStep);) {
      bytes += std::ssize(*passage);
      // A passage can be twice as long as asked for.
      if (bytes > kPassageBytes && bytes / (4 * ample_bytes()) > *request_.count) return true;
    }
    return false;
  }

  void read_rows(TextReader& reader) {
    while (const auto line = reader.next_line()) {
      if (line->find_first_not_of(" \t\n") == std::string_view::npos) continue;
      offer_json(*line, fmt::format("line {}", reader.line()));
    }
  }

  void read_array(TextReader& reader) {
    Index number = 0;
    for (ArrayReader array(reader); const auto element = array.next_element();)
      offer_json(*element, fmt::format("element {} on line {}", ++number, array.line()), true);
  }

  void read_table() {
    tables_.open_table(of_file_.data);
    while (const std::optional<DataHelper::Row> row = tables_.next_row()) {
      offer_json(row->json, row->place);
      if (selection_.is_complete()) return;
    }
  }

  void offer_json(std::string_view json, std::string place, bool is_element = false) {
    longest_text_ = std::max(longest_text_, std::ssize(json));
    place_ = std::move(place);
    JsonRow row = parse_row(json, place_, of_file_, is_element);
    if (selection_.is_complete()) return;
    if (std::holds_alternative<RowChat>(row)) {
      if (!selection_.wants_next()) return selection_.skip();
      row = encode_chat(json);
    }
    if (const auto* text = std::get_if<std::string>(&row)) {
      offer_text(*text);
    } else {
      auto& [ids, had_mask] = std::get<RowIds>(row);
      if (!had_mask) padding_.add(ids, true);
      offer_row(std::move(ids));
    }
  }

  JsonRow encode_chat(std::string_view json) {
    JsonRow row = parse_row(chats_.encode_chat(of_file_.data, place_, json), place_, of_file_);
    auto* templated = std::get_if<RowIds>(&row);
    if (templated != nullptr) templated->had_mask = true;
    if (!std::exchange(has_chats_, true) && request_.log != nullptr) {
      request_.log->info(templated != nullptr
                             ? "putting chats in the model's chat template"
                             : "the model has no chat template, so prompts and answers are joined");
    }
    return row;
  }

  /// Gives what `offer_row` would, without holding all of a long row.
  void read_hdf5() {
    Sample pending;
    Index row_length = 0;
    read_hdf5_ids(of_file_, [&](const IdRun& run) {
      if (row_length == 0 && selection_.is_complete()) return;
      if (!run.had_mask) padding_.add(run.ids, run.ends_row, run.is_stream);
      row_length += std::ssize(run.ids);
      pending.insert(pending.end(), run.ids.begin(), run.ids.end());
      const bool is_split = run.is_stream || request_.purpose == Purpose::kEvaluation;
      if (is_split) {
        offer_whole_windows(pending);
      } else if (std::ssize(pending) > request_.length) {
        pending.resize(request_.length + 1);  // One more, so that the row counts as cut.
      }
      if (!run.ends_row) return;
      if (!pending.empty() || row_length == 0) selection_.offer(pending);
      pending.clear();
      row_length = 0;
    });
  }

  void read_chosen_passages(TextReader& reader) {
    for (bool first = true; const auto passage = reader.next_passage(ample_bytes());
         first = false) {
      if (!selection_.wants_next()) {
        selection_.skip();
        continue;
      }
      place_ = fmt::format("line {}", reader.line());
      Sample window = encode(*passage, {.start = first, .end = false});
      window.resize(std::min(std::ssize(window), request_.length));
      selection_.offer(std::move(window));
    }
  }

  void read_stream(TextReader& reader) {
    Sample pending;
    for (bool first = true; const auto passage = reader.next_passage(kPassageBytes);
         first = false) {
      if (selection_.is_complete()) {
        pending.clear();
        continue;
      }
      place_ = fmt::format("line {}", reader.line());
      const Sample ids = encode(*passage, {.start = first, .end = reader.is_at_end()});
      pending.insert(pending.end(), ids.begin(), ids.end());
      offer_whole_windows(pending);
    }
    offer_windows(pending);
  }

  void offer_text(std::string_view text) {
    if (text.empty()) {
      selection_.offer({});
    } else if (selection_.wants_next()) {
      offer_row(encode(text, Ends{}));
    } else {
      selection_.skip();
    }
  }

  void offer_row(Sample row) {
    if (request_.purpose == Purpose::kCalibration || row.empty()) {
      selection_.offer(std::move(row));
    } else {
      offer_windows(row);
    }
  }

  void offer_windows(std::span<const TokenId> ids) {
    for_each_piece({0, std::ssize(ids)}, request_.length, [&](Range window) {
      selection_.offer(Sample(ids.begin() + window.begin, ids.begin() + window.end));
    });
  }

  /// Leaves in `ids` what does not fill a window.
  void offer_whole_windows(Sample& ids) {
    const Index whole = std::ssize(ids) / request_.length * request_.length;
    offer_windows(std::span(ids).first(whole));
    ids.erase(ids.begin(), ids.begin() + whole);
  }

  Sample encode(std::string_view text, Ends ends) {
    if (!tokenizer_) tokenizer_ = load_tokenizer(of_file_);
    Sample ids = tokenizer_->encode(text);
    const Sample& end = tokenizer_->end_tokens();
    if (ends.start) add_start(ids);
    if (ends.end) ids.insert(ids.end(), end.begin(), end.end());
    check_vocabulary(ids);
    return ids;
  }

  void check_vocabulary(const Sample& ids) const {
    const auto outside =
        std::ranges::find_if(ids, [&](TokenId id) { return id >= request_.vocabulary; });
    if (outside == ids.end()) return;
    throw InputError(
        of_file_.data,
        fmt::format("the text that starts on {} gives the token id {}, outside "
                    "the model's vocabulary (0 to {})",
                    place_, *outside, request_.vocabulary - 1),
        fmt::format("check that the tokenizer in {} is this model's own", request_.model.string()));
  }

  const SampleRequest& request_;
  /// The request, with the file that is being read as its data.
  SampleRequest of_file_;
  /// Where the latest row or passage begins in that file.
  std::string place_;
  Index longest_text_ = 0;
  bool has_plain_text_ = false;
  bool has_chats_ = false;
  DataHelper tables_{request_, "to be read"};
  DataHelper chats_{request_, "for its chats"};
  SampleSelection selection_;
  PaddingCheck padding_;
  std::optional<Tokenizer> tokenizer_;
};

}  // namespace

Samples read_samples(const SampleRequest& request) {
  if (request.length < 1 || request.count.value_or(1) < 1) {
    throw InputError(request.data, "cannot give fewer than 1 sample, or samples of no tokens",
                     "ask for a count and a length of at least 1");
  }
  if (std::error_code error; !std::filesystem::exists(request.data, error) && !error &&
                             request.data.is_relative() && !request.data.has_extension()) {
    throw InputError(
        request.data, "no such file",
        "check the path; or, if it is a data set on the hub, " + suggest_helper(request));
  }
  std::error_code ignored;
  const bool is_folder = std::filesystem::is_directory(request.data, ignored);
  SampleReader reader(request);
  for (const Path& file : is_folder ? list_data_files(request) : std::vector{request.data})
    reader.read(file);
  return std::move(reader).finish();
}

}  // namespace shardpress
