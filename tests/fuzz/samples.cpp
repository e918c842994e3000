// Calibration data. Sections: the file's extension, and its content.

#include "data/samples/samples.h"

#include "base/unicode.h"
#include "data/samples/text_reader.h"
#include "data/tokenizer_fixture.h"
#include "fuzz/fuzz.h"
#include "io/hdf5.h"

namespace shardpress {
namespace {

// Samples take passages only from files of many megabytes.
void read_passages(const InputFile& file, Index bytes) {
  std::string by_lines;
  for (TextReader reader(file); const auto line = reader.next_line();) by_lines += *line;
  std::string by_passages;
  for (TextReader reader(file); const auto passage = reader.next_passage(bytes);) {
    require(!first_invalid_utf8(*passage), "a passage is whole characters");
    by_passages += *passage;
  }
  require(by_lines == by_passages, "lines and passages give the same text");
}

}  // namespace

void fuzz(std::string_view input) {
  const std::vector<std::string> sections = sections_of(input, 2);
  const bool is_known = sections[0] == "jsonl" || sections[0] == "csv" || sections[0] == "h5";
  const InputFile file(put_file("data." + (is_known ? sections[0] : "txt"), sections[1]));
  if (is_hdf5(file)) return;  // That parser is the HDF5 library's.
  put_file("tokenizer.json", letters_tokenizer(kStartToken, R"("unk_token": "<unk>",)"));

  const SampleRequest request{
      .data = file.path(),
      .model = input_folder(),
      .purpose = input.size() % 2 == 0 ? Purpose::kCalibration : Purpose::kEvaluation,
      .count = 3,
      .length = 2 + std::ssize(input) % 7,
      .seed = input.size(),
      .vocabulary = 100,
      .helper = {}};
  const Samples samples = read_samples(request);
  require(!samples.rows.empty() && samples.rows.size() <= 3, "there are as many rows as asked for");
  for (const Sample& row : samples.rows) {
    require(!row.empty() && std::ssize(row) <= request.length, "a row has the length asked for");
    require(std::ranges::min(row) >= 0 && std::ranges::max(row) < request.vocabulary,
            "ids are in the vocabulary");
  }
  read_passages(file, request.length);
}

}  // namespace shardpress
