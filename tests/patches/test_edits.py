"""Our four edits, run in vLLM's own Python. The first test of each also runs on the stock file, where it must fail."""

import random
from functools import partial

import pytest

REPEATABLE = {"ONELETTER_REPEATABLE": "1"}
SWITCHED_OFF = pytest.mark.parametrize("off", [{}, {"ONELETTER_REPEATABLE": "0"}, {"ONELETTER_REPEATABLE": ""}])
QWEN = ["Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration"]
KERNELS = ["gvr2", "cooperative_topk", "persistent_topk"]
VOCAB_SIZE = 100  # vLLM pads the head to 128 rows


def fails_on_stock(raises=AssertionError):
    expected = pytest.mark.xfail(strict=True, raises=raises, reason="the stock file lacks the edit")
    return pytest.mark.parametrize("stock", [False, pytest.param(True, marks=expected)], ids=["patched", "stock"])


class TestDecisionRoutes:
    @pytest.fixture
    def strategies(self, play):
        return partial(play, "decision-routes.diff", "decision_routes", architectures=[*QWEN, "LlamaForCausalLM"])

    @fails_on_stock()
    def test_this_model_is_read_by_its_next_token(self, strategies, stock):
        found = strategies(stock=stock)
        assert [found[name] for name in QWEN] == ["NextTokenStrategy"] * 2

    def test_other_models_are_left_alone(self, strategies):
        assert strategies() | dict.fromkeys(QWEN) == strategies(stock=True)

    def test_the_names_are_those_of_vllms_registry(self, stock_vllm):
        registry = (stock_vllm / "model_executor/models/registry.py").read_text()
        assert all(f'"{name}":' in registry for name in QWEN)


class TestExpertReduction:
    @pytest.fixture
    def sums(self, play):
        return partial(play, "expert-reduction.diff", "expert_sums", runs=5)

    @fails_on_stock()
    def test_the_same_input_gives_the_same_bits(self, sums, stock):
        outputs = sums(REPEATABLE, stock=stock)["outputs"]
        assert outputs == [outputs[0]] * 5

    def test_only_the_order_of_the_sum_changes(self, sums):
        patched, stock = sums(REPEATABLE), sums(stock=True)
        assert set(patched["keywords"]) ^ set(stock["keywords"]) == {"use_fused_finalize"}
        assert patched["outputs"][0] == pytest.approx(stock["outputs"][0], abs=1e-4)

    @SWITCHED_OFF
    def test_switched_off_it_is_stock(self, sums, off):
        assert sums(off) == sums(stock=True)


class TestAttentionOrder:
    WIDTH = 8
    VISIBLE = (0, 1, 5, 8, 9, 60)

    @pytest.fixture
    def select(self, play):
        return partial(play, "attention-order.diff", "selected_blocks", visible=self.VISIBLE)

    def chosen(self, padding=-1):
        rng = random.Random(0)
        rows = [rng.sample(range(count), min(count, self.WIDTH)) for count in self.VISIBLE]
        return [row + [padding] * (self.WIDTH - len(row)) for row in rows]

    @fails_on_stock()
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_rows_are_sorted_in_place_with_padding_last(self, select, kernel, stock):
        ordered = [sorted(row, key=lambda block: (block < 0, block)) for row in self.chosen()]
        others = [[77] * self.WIDTH]
        assert select(REPEATABLE, kernel=kernel, written=self.chosen(), stock=stock) == others + ordered + others

    def test_leftovers_in_unused_places_never_become_blocks(self, select):
        select = partial(select, REPEATABLE, kernel="persistent_topk")
        assert select(written=self.chosen(padding=0)) == select(written=self.chosen())

    @SWITCHED_OFF
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_switched_off_the_kernels_order_stands(self, select, kernel, off):
        assert select(off, kernel=kernel, written=self.chosen())[1:-1] == self.chosen()


class TestDraftVocabulary:
    IDS = (0, 7, 8, 31, 64, 99)
    TEXT = "".join(f"{token}\n" for token in IDS)

    @pytest.fixture
    def draft(self, play, tmp_path):
        def draft(content=self.TEXT, encoding="utf-8", **arguments):
            environment = {}
            if content is not None:
                (tmp_path / "ids.txt").write_bytes(content.encode(encoding))
                environment = {"ONELETTER_DRAFT_VOCAB": str(tmp_path / "ids.txt")}
            return play("draft-vocabulary.diff", "drafts", environment, vocab_size=VOCAB_SIZE, **arguments)

        return draft

    @fails_on_stock(raises=ValueError)
    def test_the_draft_is_the_best_listed_token_of_the_main_models_head(self, draft, stock):
        found = draft(stock=stock)
        assert found["tokens"] == [max(self.IDS, key=row.__getitem__) for row in found["logits"]]
        assert set(found["tokens"]) == set(self.IDS)

    def test_listing_every_token_gives_the_stock_drafts_and_logits(self, draft):
        assert draft("\n".join(map(str, range(VOCAB_SIZE)))) == draft(None, local_argmax=False, stock=True)

    def test_switched_off_it_is_stock(self, draft):
        assert draft(None, local_argmax=False) == draft(None, local_argmax=False, stock=True)
        with pytest.raises(ValueError, match="does not implement get_top_tokens"):
            draft(None)

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
    def test_a_file_edited_by_hand_reads_the_same(self, draft, encoding):
        assert draft("99\r\n 7 \r\n\r\n0\r\n8\r\n7\r\n64\r\n31", encoding) == draft()

    @pytest.mark.parametrize(
        ("arguments", "cause"),
        [
            ({"content": "1\n100\n"}, "ids.txt:2 is not a token id below 100"),
            ({"content": "-1\n"}, "ids.txt:1 is not a token id"),
            ({"content": "1\n\nthe\n"}, "ids.txt:3 is not a token id"),
            ({"content": "\n"}, "holds no token ids"),
            ({"local_argmax": False}, '"use_local_argmax_reduction": true'),
            ({"gpus": 2}, "--tensor-parallel-size 1"),
            ({"head_dtype": "float8_e4m3fn"}, "not quantized"),
        ],
    )
    def test_what_cannot_work_stops_the_start(self, draft, arguments, cause):
        with pytest.raises(ValueError, match=cause):
            draft(**arguments)
