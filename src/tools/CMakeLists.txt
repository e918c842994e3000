shardpress_layer(tools
  SOURCES convert.cpp diff.cpp effort.cpp forecast.cpp inspect.cpp publish.cpp rates.cpp sbatch.cpp
          serving.cpp strip.cpp verify.cpp
  USES job)
set_source_files_properties(inspect.cpp PROPERTIES COMPILE_OPTIONS -O3)
