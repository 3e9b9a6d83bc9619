foreach(name judge kernels parsers schedule stress)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test PRIVATE bucketline_host)
endforeach()
target_sources(parsers_test PRIVATE parsers_fuzz.cpp)
# It passes vectors wider than the registers, but only within the file.
target_compile_options(kernels_test PRIVATE -Wno-psabi)

if(BUCKETLINE_SANITIZE MATCHES fuzzer-no-link)
  add_executable(parsers_fuzz parsers_fuzz.cpp)
  target_link_libraries(parsers_fuzz PRIVATE bucketline_control -fsanitize=fuzzer)
endif()
