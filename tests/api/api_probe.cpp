// A user of the public API.
//   api_probe copy CHECKPOINT FILE   saves what a TensorReader gives, without MPI
//   api_probe jobs MODEL FOLDER      runs two jobs at once, on the even and on the odd ranks

#include <omp.h>

#include <iostream>

#include "shardpress/job.h"
#include "shardpress/tensors.h"

namespace {

void copy(const std::string& checkpoint, const std::string& file) {
  std::vector<shardpress::Tensor> tensors;
  for (shardpress::Tensor tensor : shardpress::TensorReader(checkpoint)) {
    tensors.push_back(std::move(tensor));
  }
  shardpress::save_tensors(tensors, file);
}

void run_jobs(const std::string& model, const std::string& folder) {
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  const std::string scheme = rank % 2 == 0 ? "W4A16" : "W8A8";
  const shardpress::CompressOptions options{.model = model,
                                            .output = folder + "/" + scheme,
                                            .settings = {"quantize.scheme=" + scheme},
                                            .device = "cpu"};
  omp_set_num_threads(7);
  shardpress::compress(options, half);
  if (omp_get_max_threads() != 7) throw std::logic_error("the job changed our threads");
  try {
    shardpress::compress({.model = model, .output = options.output, .job = "fp8", .device = "cpu"},
                         half);
  } catch (const std::runtime_error& error) {
    std::cout << "caught " + std::string(error.what()) + "\n";
  }
  MPI_Comm_free(&half);
  MPI_Finalize();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv, argv + argc);
  (words.at(1) == "copy" ? copy : run_jobs)(words.at(2), words.at(3));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
