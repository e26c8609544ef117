#!/usr/bin/env bash
# Fuzzes the reader of graph.bin for some seconds (default 60). It needs clang with libFuzzer; CXX may name it.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p build/fuzz/corpus
cp tests/data/format*.bin build/fuzz/corpus
"${CXX:-clang++}" -std=c++17 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
  -Iruntime_cpp -Iruntime_cpp/include fuzz/blob.cpp -o build/fuzz/blob
exec build/fuzz/blob build/fuzz/corpus -artifact_prefix=build/fuzz/ -use_value_profile=1 -max_total_time="${1:-60}"
