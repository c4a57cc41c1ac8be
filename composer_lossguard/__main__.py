from composer_lossguard.cli.app import app

app(prog_name="lossguard")
