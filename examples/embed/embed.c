// Says how like the first sentence each of the others is, with MiniLM and no Python:
//
//   python examples/embed/export_minilm.py
//   cc -I. examples/embed/embed.c ./minilm.so -Wl,-rpath,'$ORIGIN' -o embed
//   ./embed "A cat sat on the mat." "A kitten is on a rug." "Prices rose in March."

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "minilm.h"

enum { PIECES = 30522, LONGEST_PIECE = 64, MOST_TOKENS = 512, WIDTH = 384, UNKNOWN = 100, START = 101, END = 102 };
static char vocabulary[PIECES][LONGEST_PIECE];

// The longest piece that `text` starts with, and its length there. Inside a word, pieces are written with "##".
static int longest_piece(const char *text, size_t word_length, int is_inside, size_t *length) {
  int best = UNKNOWN;
  *length = 0;
  for (int number = 0; number < PIECES; number++) {
    const char *piece = vocabulary[number];
    if (is_inside != (strncmp(piece, "##", 2) == 0)) continue;
    piece += 2 * is_inside;
    size_t own = strlen(piece);
    if (own > *length && own <= word_length && strncmp(piece, text, own) == 0) best = number, *length = own;
  }
  if (best == UNKNOWN) *length = word_length;
  return best;
}

// WordPiece, for English: it does not strip accents, as the model's own tokenizer does.
static int tokenize(char *text, int64_t *tokens) {
  int count = 0;
  tokens[count++] = START;
  for (char *at = text; *at; at++) *at = tolower((unsigned char)*at);
  while (*(text += strspn(text, " \t\n"))) {
    char *word = text, *end = text + 1;
    if (!ispunct((unsigned char)*word))
      while (*end && !ispunct((unsigned char)*end) && !isspace((unsigned char)*end)) end++;
    for (size_t length; text < end; text += length) {
      int piece = longest_piece(text, end - text, text > word, &length);
      if (count < MOST_TOKENS - 1) tokens[count++] = piece;
    }
  }
  tokens[count++] = END;
  return count;
}

int main(int count, char **sentences) {
  FILE *file = fopen("vocabulary.txt", "r");
  if (!file) return perror("vocabulary.txt"), 1;
  for (int number = 0; number < PIECES && fscanf(file, "%63s", vocabulary[number]) == 1; number++) continue;
  fclose(file);

  treadle_minilm *model;
  treadle_error error;
  if (treadle_minilm_create(&model, NULL, 0, &error)) return fprintf(stderr, "%s\n", error.message), 1;
  float first[WIDTH];
  for (int number = 1; number < count; number++) {
    int64_t tokens[MOST_TOKENS];
    treadle_tensor input = {{tokenize(sentences[number], tokens)}, 1, TREADLE_INT64, tokens}, output;
    if (treadle_minilm_run(model, &input, &output, &error)) return fprintf(stderr, "%s\n", error.message), 1;
    const float *embedding = (const float *)output.data;
    if (number == 1) memcpy(first, embedding, sizeof first);  // The next run overwrites the output.
    float likeness = 0;
    for (int at = 0; at < WIDTH; at++) likeness += first[at] * embedding[at];
    printf("%6.3f  %s\n", likeness, sentences[number]);
  }
  treadle_minilm_destroy(model);
  return 0;
}
