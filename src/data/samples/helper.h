#pragma once

// What shardpress-ids does for the program. python/shardpress_ids/serving.py is the other side.

#include <memory>
#include <optional>
#include <string>

#include "base/coprocess.h"
#include "data/samples/samples.h"

namespace shardpress {

/// One run of the helper, which starts when it is first needed. All methods throw `Error`.
class DataHelper {
 public:
  /// `task` is what messages say that the data needs the helper for.
  DataHelper(const SampleRequest& request, const char* task) : request_(request), task_(task) {}

  struct Row {
    /// Such as "row 3".
    std::string place;
    std::string json;
  };

  /// Requires that the table before it has been read to its end.
  void open_table(const Path& file);
  [[nodiscard]] std::optional<Row> next_row();

  /// Gives a row of JSON with the chat's token ids. Where the model has no chat template, a prompt
  /// and its answer give a row with their text.
  [[nodiscard]] std::string encode_chat(const Path& file, const std::string& place,
                                        std::string_view row);

 private:
  void start();
  void ask(const Path& file, const std::vector<std::string>& request);
  [[nodiscard]] std::string answer();
  [[noreturn]] void refuse(const std::string& problem) const;

  const SampleRequest& request_;
  const char* task_;
  Path file_;
  std::unique_ptr<Coprocess> process_;
};

}  // namespace shardpress
