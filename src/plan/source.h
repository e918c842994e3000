#pragma once

// The model that a job compresses: its source, after the transforms that the job calls for.

#include "recipe/job.h"
#include "tensors/side_files.h"

namespace shardpress {

/// The source's weights alone, in the type that the output will have. It describes its prediction
/// layer if a transform will need that. Throws `InputError`, as do the others.
[[nodiscard]] StoredModel read_source(const Job& job, Log& log);

/// The source with experts dropped, rotated and untied, as the job asks, and with the layers listed
/// that it names. Until the job knows which experts stay, the first ones stand for them.
[[nodiscard]] StoredModel open_source(const Job& job, Log& log);

/// Refuses to carry over a file that the job's transforms would make wrong.
void check_side_files(const Job& job, const SideFiles& files);

/// The head's or the embedding's module, as it is called if it has a tensor of its own.
[[nodiscard]] std::string end_module(const Architecture& model, Role role);

/// What a job may call the head or the embedding, whatever the files do.
[[nodiscard]] std::string_view usual_name(Role role);

/// Whether an entry of a job matches that module, and spells it out. A wide expression does not.
[[nodiscard]] bool names_end(const ModulePattern& entry, const Architecture& model, Role role);

}  // namespace shardpress
