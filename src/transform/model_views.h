#pragma once

// The forms of a model that transforms start from. Each refers to the model, which must stay.

#include <functional>
#include <string>

#include "checkpoint/stored_model.h"

namespace shardpress {

/// Its tensors as the files hold them, so that codes can still pass through.
[[nodiscard]] ModelTensors stored_view(const StoredModel& model);

/// Its tensors dequantized, with a matrix for each expert and projection.
[[nodiscard]] ModelTensors decoded_view(const StoredModel& model);

/// Calls `visit` with a config, and with each that is nested on the way to the language model's.
void for_each_text_config(Json& config, const std::function<void(Json&)>& visit);

/// Gives a view of `model` a head and an embedding of their own, if they are tied.
void untie(const StoredModel& model, Transformed& view);

}  // namespace shardpress
