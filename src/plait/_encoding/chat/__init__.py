r"""From a chat's messages to a `RenderedText`, under any chat template. The `text` package then makes the tokens.

A chat template returns one string, and does not say which characters are the answers or the user's texts. This package
finds that out. It has no table of model families: it learns about a template by rendering small *probe chats*.

Take the messages user "Hi" and assistant "Hello", under ChatML. `conversation` runs these steps:

1. `formatter` gives the messages and the tools the shapes that the template takes, such as JSON text for a call's
   arguments. `template` runs the Jinja, and `options` reads its variables and its date.
2. `rendering` renders the chat twice: as it is, and with `markers` around each text, here shown as « and ».

       <|im_start|>user\n«Hi»<|im_end|>\n<|im_start|>assistant\n«Hello»<|im_end|>\n

   With a processor, `images` then puts each image's text in the place of its image token.

3. `delimiters` learns from probe chats what comes before and after an assistant's turn.

       generation prompt  <|im_start|>assistant\n          stop  <|im_end|>

4. `turns` looks for both between the marked texts. What lies from the one through the other is learnt.

       Hello<|im_end|>

5. `checks` refuses the record if the template dropped one of its texts, calls or tools.
6. `cuts` says what a cut may take if the row is too long: earlier exchanges whole, and then the start of "Hi".

`plain` renders a prompt and an answer that are plain strings, and so need no chat template.
"""
