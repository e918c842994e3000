model: model
calibration: {data: ids.jsonl, generate: {length: 16}}
target_size: 5 bits
keep: [statistics]
