#include "base/decoded_file.h"

#include <fmt/format.h>
#include <iconv.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "base/error.h"

namespace shardpress {
namespace {

using namespace std::string_view_literals;

constexpr Index kBlockBytes = Index{256} << 10;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";
constexpr const char* kSaveAsUtf8 = "save it again as UTF-8";

const char* marked_encoding(std::string_view start) {
  if (start.starts_with("\xFF\xFE\0\0"sv) || start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32";
  return start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF") ? "UTF-16" : "UTF-8";
}

void free_gzip(z_stream* stream) {
  inflateEnd(stream);
  delete stream;
}

}  // namespace

DecodedFile::DecodedFile(const InputFile& file) : file_(file) {
  const std::string start = file.first_bytes();
  // pzstd begins a file with a frame that readers skip.
  if (start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18")) {
    zstd_ = {ZSTD_createDCtx(), ZSTD_freeDCtx};
    if (!zstd_) throw std::bad_alloc();
    // Files that were packed with --long need a window of up to 2 GB.
    ZSTD_DCtx_setParameter(zstd_.get(), ZSTD_d_windowLogMax, 31);
  }
  if (!start.starts_with("\x1F\x8B")) return;
  constexpr int kGzipOnly = 16;
  gzip_ = {new z_stream{}, free_gzip};
  if (inflateInit2(gzip_.get(), MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
}

std::string DecodedFile::read_block() {
  std::string block = file_.read_text({offset_, std::min(offset_ + kBlockBytes, file_.size())});
  offset_ += std::ssize(block);
  return block;
}

// zlib's own loop, `gzread`, would silently drop rows that were appended to a gzip file.
std::string DecodedFile::inflate_block() {
  std::string block(kBlockBytes, '\0');
  gzip_->next_out = reinterpret_cast<Bytef*>(block.data());
  for (gzip_->avail_out = block.size(); gzip_->avail_out > 0;) {
    if (gzip_->avail_in == 0) {
      packed_ = read_block();
      if (packed_.empty() && gzip_->total_in == 0) break;
      gzip_->next_in = reinterpret_cast<Bytef*>(packed_.data());
      gzip_->avail_in = packed_.size();
    }
    int status = inflate(gzip_.get(), Z_NO_FLUSH);
    // Files that were joined by `cat` hold several streams.
    if (status == Z_STREAM_END) status = inflateReset(gzip_.get());
    if (status == Z_OK) continue;
    throw InputError(
        file_.path(),
        fmt::format("is a gzip file that is {}", status == Z_BUF_ERROR ? "cut short" : "damaged"),
        "copy or download it again");
  }
  block.resize(block.size() - gzip_->avail_out);
  return block;
}

std::string DecodedFile::unpack_zstd_block() {
  const auto damage = [&](const char* kind) {
    return InputError(file_.path(), fmt::format("is a Zstandard file that is {}", kind),
                      "copy or download it again");
  };
  std::string block(kBlockBytes, '\0');
  ZSTD_outBuffer output{block.data(), block.size(), 0};
  while (output.pos < output.size) {
    if (zstd_position_ == packed_.size()) {
      packed_ = read_block();
      zstd_position_ = 0;
      if (packed_.empty() && !is_within_frame_) break;
    }
    const std::size_t before = output.pos;
    ZSTD_inBuffer input{packed_.data(), packed_.size(), zstd_position_};
    const std::size_t status = ZSTD_decompressStream(zstd_.get(), &output, &input);
    if (ZSTD_isError(status) != 0) throw damage("damaged");
    zstd_position_ = input.pos;
    is_within_frame_ = status != 0;
    if (packed_.empty() && is_within_frame_ && output.pos == before) throw damage("cut short");
  }
  block.resize(output.pos);
  return block;
}

std::string DecodedFile::unpack_block() {
  if (zstd_) return unpack_zstd_block();
  return gzip_ ? inflate_block() : read_block();
}

std::string DecodedFile::recode(std::string_view block) {
  pending_ += block;
  std::string text(2 * pending_.size(), '\0');
  char* from = pending_.data();
  char* to = text.data();
  std::size_t unread = pending_.size();
  std::size_t unwritten = text.size();
  iconv(converter_.get(), &from, &unread, &to, &unwritten);
  text.resize(text.size() - unwritten);
  pending_.erase(0, pending_.size() - unread);
  line_ += std::ranges::count(text, '\n');
  constexpr std::size_t kLongestCharacter = 4;
  if (unread == 0 || (unread < kLongestCharacter && !text.empty())) return text;
  throw InputError(file_.path(), fmt::format("line {} is not valid {}", line_, encoding_),
                   kSaveAsUtf8);
}

std::string DecodedFile::next_block() {
  std::string block = unpack_block();
  if (encoding_ != nullptr) return converter_ ? recode(block) : block;
  encoding_ = marked_encoding(block);
  if (encoding_ == "UTF-8"sv)
    return block.substr(block.starts_with(kUtf8Mark) ? kUtf8Mark.size() : 0);
  iconv_t converter = iconv_open("UTF-8", encoding_);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw InputError(file_.path(), fmt::format("is {}, which this system cannot recode", encoding_),
                     kSaveAsUtf8);
  }
  converter_ = {converter, iconv_close};
  return recode(block);
}

}  // namespace shardpress
