/* Forks while a request is running. The child is refused, and the parent's request goes on. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mpkc.h"

int main(int count, char** arguments) {
  const int32_t prompt[] = {1, 2, 3};
  mpkc_model* model;
  mpkc_error error;
  mpkc_request request = {0};
  mpkc_finish finish = MPKC_RUNNING;
  uint64_t id;
  int status;
  request.size = sizeof request;
  request.tokens = prompt;
  request.token_count = 3;
  request.max_new_tokens = 5;
  if (count != 2 || mpkc_create(arguments[1], NULL, &model, NULL)) return 1;
  if (mpkc_submit(model, &request, &id, NULL) || mpkc_wait(model, &id, 1, NULL, 0, 0, NULL)) return 2;

  if (!fork()) {
    alarm(30);
    if (mpkc_wait(model, &id, 1, NULL, UINT32_MAX, 0, &error) != MPKC_INVALID_ARGUMENT) return 3;
    mpkc_destroy(model);
    puts(error.message);
    return 0;
  }
  if (wait(&status) < 0 || status) return 4;

  while (finish == MPKC_RUNNING) {
    int32_t token;
    size_t taken;
    if (mpkc_wait(model, &id, 1, NULL, UINT32_MAX, 0, NULL)) return 5;
    if (mpkc_poll(model, id, &token, 1, &taken, &finish, NULL)) return 6;
    if (taken) printf("%d ", token);
  }
  mpkc_destroy(model);
  return 0;
}
