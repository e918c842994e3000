shardpress_layer(container
  SOURCES byte_cursor.cpp hdf5_library.cpp hdf5_reader.cpp hdf5_writer.cpp mindspore_file.cpp
          pdparams_file.cpp pickle.cpp record_log.cpp safetensors.cpp shape.cpp tensor_file.cpp torch_reader.cpp
          torch_writer.cpp zip.cpp
  USES base
  LIBRARIES PkgConfig::HDF5 PkgConfig::DEFLATE)
