/* One Adam step from C, with the built-in cpu_adam. */
#include <opkiln/opkiln.h>
#include <stdio.h>

static const int64_t shape[] = {4};

static opkiln_value floats(float* data) {
  const opkiln_tensor tensor = {.data = data,
                                .device_type = OPKILN_CPU,
                                .ndim = 1,
                                .dtype = {OPKILN_FLOAT, 32, 1},
                                .shape = shape};
  return (opkiln_value){.kind = OPKILN_TENSOR, .as.tensor = tensor};
}

int main(void) {
  float parameter[] = {1, 2, 3, 4};
  float gradient[] = {0.5F, -0.5F, 2, -2};
  float mean[4] = {0};
  float variance[4] = {0};
  const opkiln_value arguments[] = {
      floats(parameter),
      floats(gradient),
      floats(mean),
      floats(variance),
      {.kind = OPKILN_INTEGER, .name = "step", .as.integer = 1},
      {.kind = OPKILN_REAL, .name = "lr", .as.real = 0.1},
  };

  opkiln_op* adam = NULL;
  opkiln_status status = opkiln_load("cpu_adam", NULL, &adam);
  if (status == OPKILN_OK) {
    status = opkiln_call(adam, "step", arguments, sizeof arguments / sizeof *arguments, NULL, NULL);
  }
  opkiln_release(adam);
  if (status != OPKILN_OK) {
    fprintf(stderr, "%s\n", opkiln_last_error());
    return 1;
  }
  printf("%.3f %.3f %.3f %.3f\n", parameter[0], parameter[1], parameter[2], parameter[3]);
  return 0;
}
