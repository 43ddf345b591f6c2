// torch has renamed these.
#pragma once

#define AT_CHECK TORCH_CHECK
#define AT_WARN TORCH_WARN
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)
