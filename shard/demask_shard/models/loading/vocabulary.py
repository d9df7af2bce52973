"""A checkpoint's tokenizer, in the one form that routers read, and its mask and stop ids."""

import json
from collections.abc import Sequence

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from demask_common.chat_template import ChatTemplate
from demask_common.errors import StartupError
from demask_shard.models.families.family import KnownToken
from demask_shard.models.loading.checkpoint import Checkpoint


class Vocabulary:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        special_tokens = checkpoint.read_json("special_tokens_map.json")
        settings = special_tokens | checkpoint.read_json("tokenizer_config.json")
        # Templates refer to tokens by these names, such as "eos_token".
        spellings = {
            key: _spelling(value) for key, value in settings.items() if key.endswith("_token")
        }
        self.named_tokens = {key: spelling for key, spelling in spellings.items() if spelling}
        try:
            added = settings.get("added_tokens_decoder") or {}
            self._added = {int(key): AddedToken(**token) for key, token in added.items()}
            self._tokenizer = self._load_tokenizer()
            self.chat_template = self._find_chat_template(settings.get("chat_template"))
            if self.chat_template is not None:
                # It is compiled here, or only the router would fail.
                ChatTemplate(self.chat_template, self.named_tokens)
        except TemplateError as error:
            raise StartupError(
                f"the chat template in {checkpoint.folder} is not valid: {error}"
            ) from None
        except Exception as error:  # tokenizers raises plain Exception
            raise StartupError(
                f"cannot load the tokenizer in {checkpoint.folder}: {error}"
            ) from None
        self.has_tokenizer = self._tokenizer is not None

    def files(self) -> dict[str, bytes]:
        """What a router needs; nothing if the checkpoint has no tokenizer."""
        if self._tokenizer is None:
            return {}
        settings = {**self.named_tokens, "chat_template": self.chat_template}
        return {
            "tokenizer.json": self._tokenizer.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings, sort_keys=True).encode(),
        }

    def encode(self, message: str) -> list[int]:
        """An operator's sample: a chat of one message, or without a template the text itself."""
        assert self._tokenizer
        if self.chat_template is None:
            return list(self._tokenizer.encode(message).ids)
        template = ChatTemplate(self.chat_template, self.named_tokens)
        text = template.render([{"role": "user", "content": message}])
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids) if self._tokenizer else str(list(token_ids))

    def token_ids(self) -> dict[str, int]:
        return self._tokenizer.get_vocab() if self._tokenizer else {}

    def control_ids(
        self, mask_id: int | None, stop_ids: Sequence[int]
    ) -> tuple[int | None, list[int]]:
        """The mask and stop ids: those given, or else what the checkpoint or its family tells."""
        family = self._checkpoint.family
        name = self._checkpoint.name
        if family.mask is None and mask_id is not None:
            raise StartupError(
                f"--mask-id does not apply: {family.name} models have no mask", flags=["--mask-id"]
            )
        if family.mask and mask_id is None:
            mask_id = next(iter(self._find("mask_token", [family.mask])), None)
        stop_ids = sorted(set(stop_ids or self._find("eos_token", family.stops)))

        unknown = []
        if family.mask and mask_id is None:
            unknown.append("--mask-id")
        if not stop_ids:
            unknown.append("--stop-id")
        if unknown:
            raise StartupError(
                f"the files of {name} do not name its control tokens: pass {' and '.join(unknown)}",
                flags=unknown,
            )
        size = self._checkpoint.config.vocab_size
        for role, token_id in [("mask", mask_id), *(("stop", stop_id) for stop_id in stop_ids)]:
            if token_id is not None and not 0 <= token_id < size:
                raise StartupError(
                    f"{role} id {token_id} is outside the vocabulary of {name}, 0 to {size - 1}",
                    flags=[f"--{role}-id"],
                )
        if mask_id in stop_ids:
            raise StartupError(
                f"id {mask_id} cannot be both the mask and a stop id",
                flags=["--mask-id", "--stop-id"],
            )
        return mask_id, stop_ids

    def _find(self, role: str, known: Sequence[KnownToken]) -> list[int]:
        """Every id that has a role such as "eos_token", the most trusted first."""
        checkpoint = self._checkpoint
        found: list[object] = []
        for file in ("config.json", "generation_config.json"):
            value = checkpoint.read_json(file).get(f"{role}_id")
            found += value if isinstance(value, list) else [value]
        found.append(self._id_of(self.named_tokens.get(role, "")))
        as_published = checkpoint.config.vocab_size == checkpoint.family.published_vocab_size
        for token in known:
            spelled = self._id_of(token.spelling) if token.spelling else None
            found.append(token.published_id if spelled is None and as_published else spelled)
        return [token_id for token_id in found if isinstance(token_id, int)]

    def _id_of(self, spelling: str) -> int | None:
        if self._tokenizer:
            token_id: int | None = self._tokenizer.token_to_id(spelling)
            return token_id
        return next((key for key, token in self._added.items() if token.content == spelling), None)

    def _load_tokenizer(self) -> Tokenizer | None:
        checkpoint = self._checkpoint
        if checkpoint.has("tokenizer.json"):
            tokenizer = Tokenizer.from_str(checkpoint.read_text("tokenizer.json"))
        elif checkpoint.has("merges.txt") or checkpoint.has("tokenizer.model"):
            tokenizer = _convert(checkpoint)
        else:
            return None
        # tokenizer_config.json may add tokens that tokenizer.json lacks.
        added = [token for _, token in sorted(self._added.items())]
        missing = [token for token in added if tokenizer.token_to_id(token.content) is None]
        tokenizer.add_tokens(missing)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _find_chat_template(self, configured: str | list[dict[str, str]] | None) -> str | None:
        if self._checkpoint.has("chat_template.jinja"):
            return self._checkpoint.read_text("chat_template.jinja")
        if isinstance(configured, list):
            defaults = (entry["template"] for entry in configured if entry["name"] == "default")
            return next(defaults, None)
        return configured


def _convert(checkpoint: Checkpoint) -> Tokenizer:
    """Older tokenizer files leave the rest of the pipeline to a class.

    Only those of transformers itself are used.
    """
    import transformers  # takes seconds

    name = checkpoint.read_json("tokenizer_config.json").get("tokenizer_class")
    kind = getattr(transformers, str(name).removesuffix("Fast"), None)
    if kind is None and checkpoint.family.tokenizer_class:
        kind = getattr(transformers, checkpoint.family.tokenizer_class)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedTokenizerBase)):
        raise ValueError(
            f"there is no tokenizer.json, and tokenizer_class {name!r} "
            "is not one that transformers has"
        )
    loaded = kind.from_pretrained(checkpoint.folder, trust_remote_code=False)
    tokenizer: Tokenizer = loaded.backend_tokenizer
    return tokenizer


def _spelling(value: object) -> str | None:
    spelling = value.get("content") if isinstance(value, dict) else value
    return spelling if isinstance(spelling, str) else None
