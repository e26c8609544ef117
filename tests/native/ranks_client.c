/* Starts the two ranks of a split model with fork, and prints the tokens that rank 0 generates. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mpkc.h"

static mpkc_error error;

static void check(mpkc_status status) {
  if (status == MPKC_OK) return;
  fprintf(stderr, "%s\n", error.message);
  _exit(1);
}

int main(int count, char** arguments) {
  const int32_t prompt[] = {1, 2, 3};
  mpkc_request request = {.size = sizeof request, .tokens = prompt, .token_count = 3, .max_new_tokens = 5};
  mpkc_group_id id;
  mpkc_options options = {.size = sizeof options, .group = id.text};
  mpkc_model* model;
  uint64_t running;
  int status = 0;

  check(mpkc_make_group_id(&id, &error));
  options.rank = fork() == 0;
  check(mpkc_create(arguments[count - 1], &options, &model, &error));
  check(options.rank ? mpkc_follow(model, &error) : mpkc_submit(model, &request, &running, &error));
  for (mpkc_finish finish = MPKC_RUNNING; !options.rank && finish == MPKC_RUNNING;) {
    int32_t token;
    size_t tokens;
    check(mpkc_wait(model, &running, 1, NULL, UINT32_MAX, 0, &error));
    check(mpkc_poll(model, running, &token, 1, &tokens, &finish, &error));
    if (tokens) printf("%d ", token);
  }
  mpkc_destroy(model);
  if (!options.rank) wait(&status);
  return status != 0;
}
