/* Prints the continuation of 1 2 3 by the model in the folder argv[1], then the message for a bad request. */
#include <stdio.h>

#include "mpkc.h"

int main(int argc, char** argv) {
  int32_t prompt[] = {1, 2, 3}, tokens[2];
  mpkc_request request = {.size = sizeof request, .tokens = prompt, .token_count = 3, .max_new_tokens = 5};
  mpkc_finish finish = MPKC_RUNNING;
  mpkc_model* model = NULL;
  mpkc_error error = {"no folder"};
  uint64_t id;
  size_t count, i;
  if (argc < 2 || mpkc_create(argv[1], NULL, &model, &error) || mpkc_submit(model, &request, &id, &error)) goto failed;
  while (finish == MPKC_RUNNING) {
    if (mpkc_advance(model, 4, NULL, &error) || mpkc_poll(model, id, tokens, 2, &count, &finish, &error)) goto failed;
    for (i = 0; i < count; ++i) printf("%d ", tokens[i]);
  }
  request.token_count = 0;
  if (mpkc_submit(model, &request, &id, &error) != MPKC_INVALID_ARGUMENT) goto failed;
  printf("\n%s\n", error.message);
  mpkc_destroy(model);
  return 0;
failed:
  fprintf(stderr, "%s\n", error.message);
  mpkc_destroy(model);
  return 1;
}
