// text_probe encode TOKENIZER.json|MODEL TEXTS
//   Prints a line of ids, with the start and end tokens, for each text. In the file TEXTS, each is
//   followed by the byte FF, which UTF-8 never has.
// text_probe calibration|evaluation MODEL DATA COUNT LENGTH SEED VOCABULARY
//   Prints a line with the samples available, cut and dropped, then a line of ids for each sample.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <vector>

#include "base/error.h"
#include "data/samples/samples.h"
#include "data/tokenizer/tokenizer.h"

namespace shardpress {
namespace {

void print_ids(const Sample& ids) { fmt::print("{}\n", fmt::join(ids, " ")); }

void encode(const Path& source, const Path& texts_file) {
  std::optional<Tokenizer> of_model = Tokenizer::of_model(source);
  const Tokenizer tokenizer = of_model ? std::move(*of_model) : Tokenizer(source);
  const std::string texts = read_file(texts_file);
  for (std::size_t begin = 0, end = 0; (end = texts.find('\xFF', begin)) != std::string::npos;
       begin = end + 1) {
    Sample ids = tokenizer.encode(std::string_view(texts).substr(begin, end - begin));
    ids.insert(ids.begin(), tokenizer.start_tokens().begin(), tokenizer.start_tokens().end());
    ids.insert(ids.end(), tokenizer.end_tokens().begin(), tokenizer.end_tokens().end());
    print_ids(ids);
  }
}

void sample(const std::vector<std::string>& arguments) {
  const Samples samples = read_samples(
      {.data = arguments[2],
       .model = arguments[1],
       .purpose = arguments[0] == "evaluation" ? Purpose::kEvaluation : Purpose::kCalibration,
       .count = std::stoll(arguments[3]),
       .length = std::stoll(arguments[4]),
       .seed = std::stoull(arguments[5]),
       .vocabulary = std::stoll(arguments[6])});
  fmt::print("{} {} {}\n", samples.available, samples.cut, samples.dropped);
  for (const Sample& row : samples.rows) print_ids(row);
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3 && arguments[0] == "encode") {
    encode(arguments[1], arguments[2]);
  } else if (arguments.size() == 7) {
    sample(arguments);
  } else {
    throw InputError("text_probe", "wrong arguments", "see the top of text_probe.cpp");
  }
}

}  // namespace
}  // namespace shardpress

int main(int argc, char** argv) {
  try {
    shardpress::run({argv + 1, argv + argc});
  } catch (const shardpress::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return static_cast<int>(error.code());
  }
}
